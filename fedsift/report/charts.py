"""The geometry of the report's charts. The templates draw it, and escape every name."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from fedsift.common.records import Array
from fedsift.common.words import size

WIDTH, HEIGHT = 720, 260
LEFT, RIGHT, TOP, BOTTOM = 52, 30, 10, 30
"""The margins of a line chart."""
COLOURS = ("#1f6fb2", "#e08214", "#2a9d6f", "#b2457c", "#7261b8", "#8c6d31", "#17a2b8", "#6b7280")
MAX_NAMES = 40
"""The most sites or classes that a chart names one by one."""
_INK = np.array([17, 74, 125])


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def lines(curves: Mapping[str, Sequence[tuple[float, float]]]) -> dict[str, Any] | None:
    """Lay out curves of accuracy against bytes. Bytes that span a wide range get a log scale."""
    all_points = [point for curve in curves.values() for point in curve]
    if not all_points:
        return None
    byte_counts, accuracies = zip(*all_points, strict=True)
    low_power = math.log10(min(byte_counts))
    high_power = math.log10(max(byte_counts))
    log_scale = high_power - low_power > 1.3
    if log_scale:
        low_power, high_power = math.floor(low_power), math.ceil(high_power)
        x_ticks = [10.0**power for power in range(low_power, high_power + 1)]
    else:
        x_ticks = round_ticks(0, max(byte_counts))
    y_ticks = round_ticks(
        100 * max(min(accuracies) - 0.01, 0), 100 * min(max(accuracies) + 0.01, 1)
    )

    def x(byte_count: float) -> float:
        if log_scale:
            share = (math.log10(byte_count) - low_power) / (high_power - low_power)
        else:
            share = byte_count / x_ticks[-1]
        return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)

    def y(percentage: float) -> float:
        share = (percentage - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - TOP), 1)

    series = {
        name: [(x(byte_count), y(100 * accuracy)) for byte_count, accuracy in curve]
        for name, curve in curves.items()
        if curve
    }
    return {
        "x_ticks": [(x(tick), size(tick)) for tick in x_ticks],
        "y_ticks": [(y(tick), f"{tick:g} %") for tick in y_ticks],
        "series": series,
    }


def round_ticks(low: float, high: float) -> list[float]:
    """Round numbers that cover the range, 1, 2 or 5 times a power of ten apart."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= high - low)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def histogram(gains: Sequence[float]) -> list[tuple[str, int, bool]]:
    """Bin the sites' gains. Each bin is its label, its count, and whether it is a loss."""
    upper_edges = {
        "lost over 10": -0.1,
        "lost 2 to 10": -0.02,
        "within 2": 0.02,
        "gained 2 to 10": 0.1,
        "gained 10 to 25": 0.25,
        "gained over 25": np.inf,
    }
    counts, _ = np.histogram(gains, [-np.inf, *upper_edges.values()])
    return [
        (label, int(count), edge < 0)
        for (label, edge), count in zip(upper_edges.items(), counts, strict=True)
    ]


def heat_map(values: Sequence[Sequence[float]], closeness: bool = False) -> str:
    """A picture with a pixel per cell: dark for large values, or for `closeness` small ones."""
    array = np.array(values, "f8")
    if closeness:
        off_diagonal = array[~np.eye(len(array), dtype=bool)]
        low, high = np.percentile(off_diagonal, [2, 95]) if off_diagonal.size else (0, 1)
        shade = 1 - ((array - 0.8 * low) / max(high - 0.8 * low, 1e-9)).clip(0, 1)
    else:
        shade = array / np.maximum(array.sum(axis=1, keepdims=True), 1)
    return _data_url(255 + shade[..., None] * (_INK - 255))


def blocks(labels: Sequence[int]) -> list[tuple[int, int]]:
    """Where each group starts along the diagonal, and its length."""
    _, starts, counts = np.unique(labels, return_index=True, return_counts=True)
    return list(zip(starts.tolist(), counts.tolist(), strict=True))


def upload_grid(rounds: Sequence[Mapping[str, Sequence[str]]]) -> dict[str, Any] | None:
    """Draw who uploaded what: a row per site, a column per round, and in it a stripe per part."""
    parts = sorted({part for uploads in rounds for part in uploads})
    uploaders: set[str] = set()
    for uploads in rounds:
        uploaders.update(*uploads.values())
    if not uploaders:
        return None
    sites = sorted(uploaders)
    row_of = {site: row for row, site in enumerate(sites)}
    pixels = np.full((len(sites), len(rounds), len(parts) + 1, 3), 243)  # light grey
    pixels[:, :, -1] = 255  # a white gap after each round
    for column, uploads in enumerate(rounds):
        for stripe, part in enumerate(parts):
            rows = [row_of[site] for site in uploads.get(part, ())]
            pixels[rows, column, stripe] = ImageColor.getrgb(colour(stripe))
    picture = _data_url(pixels.reshape(len(sites), -1, 3))
    return {"parts": parts, "sites": sites, "rounds": len(rounds), "picture": picture}


def _data_url(pixels: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels.round().astype("u1")).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
