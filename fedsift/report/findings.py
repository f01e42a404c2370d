"""What a model has learned, as tables and plots: the plain regression, and each column's curve."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fedsift.maths.intervals import Z
from fedsift.report.figures import number
from fedsift.report.plots import GREY, Line, Plot

Entry = Mapping[str, Any]
EFFECTS_HEADER = ("term", "estimate", "low", "high", "p")
_SHOWN_POINTS = 4
"""A terminal gets every fourth point of a curve."""


def effects_sheet(effects: Entry) -> list[Sequence[object]]:
    """The rows of effects.csv. A term without an estimate has empty cells."""
    return [EFFECTS_HEADER, *([term[key] for key in EFFECTS_HEADER] for term in effects["terms"])]


def effects_table(effects: Entry) -> list[list[str]]:
    rows = [["term", effects["measure"], "95 % interval", "p"]]
    for term in effects["terms"]:
        if term["estimate"] is None:
            rows.append([term["term"], "none", "", ""])
            continue
        like = min(abs(term["estimate"]), 5 * (term["high"] - term["low"]))
        estimate, low, high = (number(term[key], like=like) for key in ("estimate", "low", "high"))
        p = "<0.001" if term["p"] < 0.001 else f"{term['p']:.3f}"
        rows.append([term["term"], estimate, f"{low} to {high}", p])
    return rows


def effects_notes(effects: Entry) -> list[str]:
    """The regression's own notes, and one for each reason why terms have no estimate."""
    by_cause: dict[str, list[str]] = {}
    for term in effects["terms"]:
        if term["note"]:
            by_cause.setdefault(term["note"], []).append(repr(term["term"]))
    missing = [f"No estimate for {', '.join(terms)}: {cause}." for cause, terms in by_cause.items()]
    return [*effects["notes"], *missing]


def curve_plot(curve: Entry) -> Plot:
    rows, levels = _banded(curve), curve["levels"]
    ends = (-1, len(levels)) if levels else (rows[0][0], rows[-1][0])
    zero = Line([[end, 0] for end in ends], colour=GREY, kind="dashed")
    lines = [zero, Line(rows, kind="dots" if levels else "line")]
    return Plot(
        curve["column"], "", curve["measure"], lines, levels=levels, of_ratios=curve["is_log"]
    )


def curves_table(curves: Sequence[Entry]) -> list[list[str]]:
    rows = [["column", "at", "", "95 % band"]]
    for curve in curves:
        places = curve["levels"] or [f"{point:.4g}" for point in curve["points"]]
        pairs = [*zip(places, _banded(curve), strict=True)]
        for place, (_, *scores) in pairs[:: 1 if curve["levels"] else _SHOWN_POINTS]:
            if curve["is_log"]:
                scores = [math.exp(min(score, 700)) for score in scores]
            like = scores[0] if curve["is_log"] else max(map(abs, scores))
            middle, low, high = (number(score, like=like) for score in scores)
            measure = f"{curve['measure']}: {middle}"
            rows.append(
                [curve["column"], place, measure, f"{low} to {high}" if low != high else ""]
            )
    return rows


def _banded(curve: Entry) -> list[list[float]]:
    places = curve["points"] or range(len(curve["levels"]))
    return [
        [place, score, score - Z * error, score + Z * error]
        for place, score, error in zip(places, curve["scores"], curve["errors"], strict=True)
    ]
