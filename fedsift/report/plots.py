"""The geometry of a small plot of lines, bands and dots. The templates draw it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fedsift.report.charts import colour, round_ticks

WIDTH, HEIGHT = 300, 240
LEFT, RIGHT, TOP, BOTTOM = 50, 14, 8, 40
GREY = "#9aa5b1"

Range = tuple[float, float]


@dataclass(frozen=True)
class Line:
    rows: Sequence[Sequence[float]]
    """Each has x and y, and may have the two ends of an interval."""
    name: str = ""
    colour: str = colour(0)
    kind: str = "line"
    """Or "faint", "dashed", or "dots", whose intervals are bars in place of a band."""


@dataclass(frozen=True)
class Plot:
    title: str
    x_title: str
    y_title: str
    lines: list[Line]
    x_range: Range | None = None
    y_range: Range | None = None
    levels: list[str] = field(default_factory=list)
    """The names of x = 0, 1, and so on."""
    of_ratios: bool = False
    """The y are logarithms, and the axis shows their ratios."""

    @property
    def named(self) -> list[Line]:
        return [line for line in self.lines if line.name]

    def layout(self) -> dict[str, Any]:
        rows = [row for line in self.lines for row in line.rows]
        x_range = self.x_range or _span([row[0] for row in rows])
        y_range = self.y_range or _span([value for row in rows for value in row[1:]])
        x_ticks, y_ticks = (
            _ticks(x_range),
            _ratio_ticks(y_range) if self.of_ratios else _ticks(y_range),
        )
        if self.levels:
            x_range, x_ticks = (-0.5, len(self.levels) - 0.5), [*enumerate(self.levels)]

        def x(value: float) -> float:
            return round(LEFT + _share(value, x_range) * (WIDTH - LEFT - RIGHT), 1)

        def y(value: float) -> float:
            return round(HEIGHT - BOTTOM - _share(value, y_range) * (HEIGHT - BOTTOM - TOP), 1)

        return {
            "x_ticks": [(x(value), text) for value, text in x_ticks],
            "y_ticks": [(y(value), text) for value, text in y_ticks],
            "lines": [
                (line, [(x(row[0]), *map(y, row[1:])) for row in line.rows])
                for line in self.lines
                if line.rows
            ],
        }


def _span(values: list[float]) -> Range:
    low, high = min(values, default=0), max(values, default=1)
    margin = 0.02 * (high - low) or 0.5
    return low - margin, high + margin


def _share(value: float, span: Range) -> float:
    """What lies outside is drawn just there, and the frame cuts it off."""
    return min(max((value - span[0]) / (span[1] - span[0]), -5), 5)


def _ticks(span: Range) -> list[tuple[float, str]]:
    within = [tick for tick in round_ticks(*span) if -1e-6 <= _share(tick, span) <= 1 + 1e-6]
    return [(tick, f"{tick:.6g}".replace("-", "−")) for tick in within]


def _ratio_ticks(span: Range) -> list[tuple[float, str]]:
    low, high = (min(max(end, -20), 20) for end in span)
    if high - low < 1.6:
        return [
            (math.log(tick), text)
            for tick, text in _ticks((math.exp(low), math.exp(high)))
            if tick > 0
        ]
    factors = (1, 2, 5) if high - low < 5 else (1,)
    ratios = [factor * 10.0**power for power in range(-9, 10) for factor in factors]
    return [(math.log(ratio), f"{ratio:g}") for ratio in ratios if low <= math.log(ratio) <= high]
