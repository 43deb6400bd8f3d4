"""What transformers gives on one process. It takes only the order of the images from plait."""

import torch
from PIL import Image
from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

import plait


def pixels_of(name, paths):
    images = [Image.open(path).convert("RGB") for path in paths]
    return ConvNextImageProcessorPil.from_pretrained(name)(images, return_tensors="pt").pixel_values


def logits_of(model, name, paths):
    with torch.no_grad():
        return model.eval()(pixels_of(name, paths)).logits.numpy()


def finetune(name, paths, *, epochs, batch, lr):
    """The trained model, and its losses."""
    labels = sorted({path.parent.name for path in paths})
    pixels = pixels_of(name, paths)
    classes = torch.tensor([labels.index(path.parent.name) for path in paths])
    model = ResNetForImageClassification.from_pretrained(name).train()
    head = model.classifier[1] = torch.nn.Linear(model.classifier[1].in_features, len(labels))
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    groups = [{"params": model.resnet.parameters()}, {"params": head.parameters(), "lr": 10 * lr}]
    optimizer = torch.optim.AdamW(groups, lr)

    plait.manual_seed(0)
    alone = plait.placement.all("cpu")
    order = plait.utils.data.DataLoader(range(len(paths)), batch, shuffle=True, placement=alone)
    losses = []
    for rows in [rows.tolist() for _ in range(epochs) for rows in order]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(pixels[rows]).logits, classes[rows])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses
