"""Factories, as a user would bring them."""

from torch import nn

calls = []


class Embedder(nn.Sequential):
    image_size = 16

    def forward(self, images):
        calls.append(len(images))
        return super().forward(images)


def embedder():
    return Embedder(nn.Conv2d(3, 12, 3), nn.AdaptiveAvgPool2d(1))


def wide():
    return Embedder(nn.Conv2d(3, 600, 3), nn.AdaptiveAvgPool2d(1))


def batch_norm(shape, classes):
    pool = [nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    return nn.Sequential(nn.Conv1d(shape[0], 8, 3), *pool, nn.BatchNorm1d(8), nn.Linear(8, classes))


class Branching(nn.Linear):
    def forward(self, signals):
        return super().forward(signals.mean(2) if signals.sum() > 0 else signals.amax(2))


def branching(shape, classes):
    return Branching(shape[0], classes)
