"""ResNet with its classifier, written as if for one big device."""

from __future__ import annotations

from dataclasses import dataclass

from plait import Tensor, nn

BOTTLENECK_SHRINK = 4


@dataclass(frozen=True)
class Config:
    stem_width: int
    widths: list[int]
    depths: list[int]
    has_bottlenecks: bool = True
    halves_in_first_stage: bool = False
    halves_on_entry: bool = False  # A bottleneck's stride is then on its first 1x1, not its 3x3.


class Unit(nn.Module):
    """A convolution and its batch norm, whose statistics are those of the whole, split batch."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        normal: Tensor = self.normalization(self.convolution(x))
        return normal


class Block(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        if config.has_bottlenecks:
            narrow = outputs // BOTTLENECK_SHRINK
            first, second = (stride, 1) if config.halves_on_entry else (1, stride)
            units = [
                (inputs, narrow, 1, first),
                (narrow, narrow, 3, second),
                (narrow, outputs, 1, 1),
            ]
        else:
            units = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        self.layer = nn.ModuleList(Unit(*each) for each in units)
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else Unit(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.layer
        change: Tensor = first(x)
        for unit in others:
            change = unit(change.relu())
        total: Tensor = change + self.shortcut(x)
        return total.relu()


class ResNet(nn.Module):
    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self.stem = Unit(3, config.stem_width, 7, stride=2)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.stages = nn.Sequential()
        inputs, stride = config.stem_width, 2 if config.halves_in_first_stage else 1
        for width, depth in zip(config.widths, config.depths, strict=True):
            first = Block(config, inputs, width, stride)
            others = (Block(config, width, width, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(first, *others))
            inputs, stride = width, 2
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        """Logits, from images of batch, colours, height, width."""
        features = self.stages(self.pool(self.stem(images).relu()))
        logits: Tensor = self.head(features.mean((2, 3)))
        return logits
