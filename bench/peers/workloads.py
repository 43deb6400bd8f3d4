"""The training workloads by name, for any torch-like module `fw`.

A name is one of `models.GPT_SIZES`, or `resnet50-bN` for N images a rank.
"""

import models


def is_gpt(name):
    return name in models.GPT_SIZES


def build_model(fw, name):
    if not is_gpt(name):
        return models.resnet(fw)
    layers, width, heads, sequence, _, vocabulary = models.GPT_SIZES[name]
    return models.gpt(fw, layers, width, heads, sequence, vocabulary)


def global_batch(name, ranks):
    return models.GPT_SIZES[name][4] if is_gpt(name) else ranks * int(name.rpartition("-b")[2])


def make_batch(fw, name, rows, **layout):
    if not is_gpt(name):
        return fw.randn(rows, 3, 224, 224, **layout), fw.randint(1000, (rows,), **layout)
    *_, sequence, _, vocabulary = models.GPT_SIZES[name]
    return (fw.randint(vocabulary, (rows, sequence), **layout),) * 2


def make_optimizer(fw, name, model, **options):
    if is_gpt(name):
        return fw.optim.AdamW(model.parameters(), lr=1e-3, **options)
    return fw.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, **options)


def eager_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(*batch).backward()
    optimizer.step()


def calls_per_round(name):
    return 20 if name == "gpt-small" else 1
