"""VGG-11 with BatchNorm at an eighth of its width, in the paper's six blocks."""

from torch import nn


def network(num_classes: int) -> nn.Sequential:
    blocks, before = nn.Sequential(), 3
    for widths in ([8], [16], [32, 32], [64, 64], [64, 64]):
        layers: list[nn.Module] = []
        for width in widths:
            layers += [nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            before = width
        pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()] if len(blocks) == 4 else []
        blocks.append(nn.Sequential(*layers, nn.MaxPool2d(2), *pooling))
    return blocks.append(nn.Linear(before, num_classes))
