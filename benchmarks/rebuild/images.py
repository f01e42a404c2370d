"""Solving a class's mean embedding for its three images.

The attacker is given the embedder's whole output, though only a projection of it is sent. The
baseline is the three images' own mean. Both are judged on thumbnails, where a likeness would show.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.rebuild.solving import Nearness, nearness
from fedsift.data.columns import Media
from fedsift.data.formats.images import read_pixels
from fedsift.models.pretrained import Pretrained

_THUMBNAIL = 28
_SCALES = (7, 14, 28, 56)
"""The guess is a sum of pictures of these sides, which favours smooth ones."""


def attack(images: list[Media], embedder: str, steps: int = 120) -> tuple[Nearness, Nearness]:
    loaded = Pretrained("image", embedder, reduce=False).loaded
    side, mean, deviation = (loaded.preprocessing[key] for key in ("side", "mean", "std"))
    pixels = (np.array([read_pixels(image, side) for image in images]) / 255 - mean) / deviation
    truth = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)
    with torch.no_grad():
        embeddings = loaded.forward(truth)
    sent = torch.stack([embeddings.mean(dim=0), embeddings.std(dim=0)])

    torch.manual_seed(0)
    layers = [(0.1 * torch.randn(len(images), 3, scale, scale)) for scale in _SCALES]
    optimiser = torch.optim.Adam([layer.requires_grad_() for layer in layers], lr=0.05)

    def guess() -> Tensor:
        return torch.stack([interpolate(layer, side, mode="bilinear") for layer in layers]).sum(0)

    for _ in range(steps):
        optimiser.zero_grad()
        ours = loaded.forward(guess())
        (torch.stack([ours.mean(dim=0), ours.std(dim=0)]) - sent).square().sum().backward()
        optimiser.step()

    small = [
        interpolate(batch, _THUMBNAIL, mode="area").detach().numpy() for batch in (truth, guess())
    ]
    real, found = (batch / small[0].std() for batch in small)
    kinds, means = np.zeros(len(images)), np.broadcast_to(real.mean(axis=0), real.shape)
    return nearness(real, found, kinds), nearness(real, means, kinds)
