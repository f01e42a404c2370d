"""Embedders with no random part, so that their identity is the same on every machine."""

import torch
from torch import nn


class Letters(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", (torch.arange(26 * 8) * 7 % 11).reshape(26, 8) / 8)

    def forward(self, texts):
        counts = [[text.count(chr(ord("a") + i)) for i in range(26)] for text in texts]
        return torch.tensor(counts, dtype=torch.float32).to(self.mixing.device) @ self.mixing


class Colours(nn.Sequential):
    """Its `pretrained_cfg` was not heeded in format 1."""

    image_size = 4
    pretrained_cfg = {"input_size": (3, 8, 8), "mean": (0.1,) * 3, "std": (2.0,) * 3}

    def __init__(self):
        super().__init__(nn.AvgPool2d(2))
