"""The device to compute on, and the narrowest numbers that it is fast at."""

import math
from functools import cache

import torch
from torch import Tensor, nn


@cache
def device() -> torch.device:
    if torch.cuda.is_available():
        torch.backends.cudnn.deterministic = True
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def reduce_precision(module: nn.Module, by_row: bool = False) -> torch.dtype | None:
    """Prepare a frozen module for fast inference. Returns the type to autocast to, if any."""
    if device().type != "cpu":
        return torch.float16
    if torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    if torch.cpu._is_avx2_supported():
        layers = [
            (parent, name, child)
            for parent in module.modules()
            for name, child in parent.named_children()
            if type(child) is nn.Linear and min(child.weight.shape) >= 128
        ]
        # The first layers see the rawest input, and rounding there costs most of the accuracy.
        for parent, name, child in layers[len(layers) // 6 :]:
            setattr(parent, name, Int8Linear(child, by_row))
    return None


class Int8Linear(nn.Module):
    """A linear layer on 8-bit integers.

    One scale serves a whole input, so an input must be one sample. With `by_row`, each row has its
    own scale.

    Transformers have a few channels that are always huge. The first input, a fixed probe, finds
    them, and part of their size moves into the weights (SmoothQuant, arXiv:2211.10438).
    """

    def __init__(self, linear: nn.Linear, by_row: bool = False) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self._by_row = by_row
        self._packed: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if self._packed is None:
            self._calibrate(rows)
            return nn.functional.linear(inputs, self.weight, self.bias)
        rows = rows * self._smoothing
        if self._by_row:
            scales = rows.abs().amax(1, keepdim=True).clamp_min_(1e-9) / 127
            levels = rows.div_(scales).add_(128.5)
            outputs = self._product(levels, 1.0, 128, None).mul_(scales)
            if self.bias is not None:
                outputs.add_(self.bias)
            return outputs.view(*inputs.shape[:-1], -1)
        low, high = (float(bound) for bound in rows.aminmax())
        scale = max(max(high, 0) - min(low, 0), 1e-9) / 254
        zero = math.ceil(-min(low, 0) / scale) if math.isfinite(scale) else 0
        levels = torch.add(zero + 0.5, rows, alpha=1 / scale, out=rows)
        return self._product(levels, scale, zero, self.bias).view(*inputs.shape[:-1], -1)

    def _product(self, levels: Tensor, scale: float, zero: int, bias: Tensor | None) -> Tensor:
        """Multiply by the weights. `levels` have a half added, so that truncation rounds them."""
        return torch.ops.onednn.qlinear_pointwise(
            levels.short().byte(), scale, zero, self._packed, self._scales, self._zeros,
            bias, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip

    def _calibrate(self, rows: Tensor) -> None:
        """Choose each channel's smoothing from the probe's rows, and quantise the weights."""
        peaks = rows.abs().amax(0)
        # A channel that the probe left quiet may not stay so.
        peaks = peaks.clamp_min(peaks.median() + 1e-9)
        self._smoothing = (self.weight.abs().amax(0).clamp_min(1e-9) / peaks).sqrt()
        weight = self.weight / self._smoothing
        # Without VNNI, pairs of products are summed in 16 bits, which 255 * 127 * 2 would overflow.
        largest = 127 if torch.cpu._is_vnni_supported() else 64
        self._scales = weight.abs().amax(1).clamp_min(1e-12) / largest
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        codes = (weight / self._scales[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(codes, None)
