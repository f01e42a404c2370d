"""A network for small pictures, in place of FMCL's ResNets."""

from torch import nn


def small_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Three convolutions and a linear layer: about 24,000 weights."""
    layers: list[nn.Module] = []
    channels = shape[0]
    for width in (16, 32, 64):
        layers += [nn.Conv2d(channels, width, 3, stride=2, padding=1), nn.GroupNorm(4, width)]
        layers.append(nn.ReLU())
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
