"""The geometry of the report's charts. The templates draw it, and escape every name."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from fedsift.common.records import Array
from fedsift.common.words import size

WIDTH, HEIGHT, LEFT, BOTTOM = 720, 260, 52, 30
COLOURS = ("#1f6fb2", "#e08214", "#2a9d6f", "#b2457c", "#7261b8", "#8c6d31", "#17a2b8", "#6b7280")
NAMED = 40
"""The most sites or classes that a chart names one by one."""
_INK = np.array([17, 74, 125])


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def lines(curves: Mapping[str, Sequence[tuple[float, float]]]) -> dict[str, Any] | None:
    """Accuracy against bytes, the bytes on a log scale if they span a wide range."""
    everything = [point for curve in curves.values() for point in curve]
    if not everything:
        return None
    xs, ys = zip(*everything, strict=True)
    low, high = math.log10(min(xs)), math.log10(max(xs))
    wide = high - low > 1.3
    low, high = (math.floor(low), math.ceil(high)) if wide else (0, 1)
    ticks = [10.0**power for power in range(low, high + 1)] if wide else _ticks(0, max(xs))
    levels = _ticks(100 * max(min(ys) - 0.01, 0), 100 * min(max(ys) + 0.01, 1))

    def x(value: float) -> float:
        share = (math.log10(value) - low) / (high - low) if wide else value / ticks[-1]
        return round(LEFT + share * (WIDTH - LEFT - 30), 1)

    def y(value: float) -> float:
        share = (value - levels[0]) / (levels[-1] - levels[0])
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - 10), 1)

    return {
        "x_ticks": [(x(tick), size(tick)) for tick in ticks],
        "y_ticks": [(y(level), f"{level:g} %") for level in levels],
        "series": {name: [(x(a), y(100 * b)) for a, b in c] for name, c in curves.items() if c},
    }


def _ticks(low: float, high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= high - low)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def histogram(gains: Sequence[float]) -> list[tuple[str, int, bool]]:
    """Label, count of sites, and whether the bin is a loss."""
    edges = [-np.inf, -0.1, -0.02, 0.02, 0.1, 0.25, np.inf]
    labels = ["lost over 10", "lost 2 to 10", "within 2", "gained 2 to 10", "gained 10 to 25"]
    counts = np.histogram(gains, edges)[0]
    return [(label, int(counts[i]), i < 2) for i, label in enumerate([*labels, "gained over 25"])]


def heat_map(values: Sequence[Sequence[float]], closeness: bool = False) -> str:
    """A picture with a pixel per cell: dark for large values, or for `closeness` small ones."""
    array = np.array(values, "f8")
    if closeness:
        apart = array[~np.eye(len(array), dtype=bool)]
        low, high = np.percentile(apart, [2, 95]) if apart.size else (0, 1)
        shade = 1 - ((array - 0.8 * low) / max(high - 0.8 * low, 1e-9)).clip(0, 1)
    else:
        shade = array / np.maximum(array.sum(axis=1, keepdims=True), 1)
    return _picture(255 + shade[..., None] * (_INK - 255))


def blocks(labels: Sequence[int]) -> list[tuple[int, int]]:
    """Where each group starts along the diagonal, and its length."""
    _, starts, counts = np.unique(labels, return_index=True, return_counts=True)
    return list(zip(starts.tolist(), counts.tolist(), strict=True))


def upload_grid(rounds: Sequence[Mapping[str, Sequence[str]]]) -> dict[str, Any] | None:
    """A row per site and a column per round, in which each modality has its own stripe."""
    parts = sorted({part for uploads in rounds for part in uploads})
    sites = sorted({site for uploads in rounds for names in uploads.values() for site in names})
    if not sites:
        return None
    rows = {site: row for row, site in enumerate(sites)}
    pixels = np.full((len(sites), len(rounds), len(parts) + 1, 3), 243)
    pixels[:, :, -1] = 255
    for column, uploads in enumerate(rounds):
        for stripe, part in enumerate(parts):
            chosen = [rows[site] for site in uploads.get(part, ())]
            pixels[chosen, column, stripe] = list(bytes.fromhex(colour(stripe)[1:]))
    picture = _picture(pixels.reshape(len(sites), -1, 3))
    return {"parts": parts, "sites": sites, "rounds": len(rounds), "picture": picture}


def _picture(pixels: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels.round().astype("u1")).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
