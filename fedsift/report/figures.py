"""Figures with their intervals in words, and the headline of any task but several classes."""

import math
from collections.abc import Mapping
from typing import Any

from fedsift.common.words import percent

Figure = Mapping[str, Any] | None
TITLES = {
    "false_alarms": "false alarms",
    "faults_found": "faults found",
    "auc": "AUC",
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "concordance": "concordance",
    "alone": "training alone",
    "other_model": "the other model",
    "gain": "gain",
    "event_rate": "share with the event",
    "observed_over_expected": "observed / expected",
    "calibration_slope": "calibration slope",
    "brier": "Brier score",
    "log_loss": "log loss",
    "mae": "mean absolute error",
    "bias": "mean error",
    "coverage": "within the 90 % interval",
}
DIFFERENCES = ("gain", "bias")
_MAIN = ("auc", "rmse", "concordance", "accuracy")


def number(value: float, signed: bool = False, like: float | None = None) -> str:
    """To the third digit of `like`, or else of itself; and at least to the unit."""
    size = abs(value if like is None else like) or 1
    decimals = min(max(2 - math.floor(math.log10(size)), 0), 12)
    text = f"{value:{'+' * signed}.{decimals}f}" if size < 1e9 else f"{value:.3g}"
    return text.replace("-", "−")


def value_of(figure: Figure, signed: bool = False) -> str:
    return number(figure["value"], signed, _size(figure, signed)) if figure else "n/a"


def ends_of(figure: Figure, signed: bool = False) -> str:
    if not figure or figure["low"] is None:
        return ""
    size = _size(figure, signed)
    return f"{number(figure['low'], signed, size)} to {number(figure['high'], signed, size)}"


def cell(figure: Figure, signed: bool = False) -> str:
    ends = ends_of(figure, signed)
    return f"{value_of(figure, signed)} ({ends})" if ends else value_of(figure, signed)


def named_cell(figures: Mapping[str, Any], name: str) -> str:
    return cell(figures.get(name), signed=name in DIFFERENCES)


def _size(figure: Mapping[str, Any], signed: bool) -> float:
    """A difference is given to the second digit of its largest end."""
    if signed:
        return 10 * max(abs(figure[key] or 0) for key in ("value", "low", "high"))
    return float(max(figure["value"], min(figure["high"] or 0, 3 * figure["value"])))


def main_of(figures: Mapping[str, Any]) -> str:
    return next(name for name in _MAIN if name in figures)


def overall(scores: Mapping[str, Any]) -> dict[str, Figure]:
    """The figures that lead a summary or a site's results. There are none for several classes."""
    measures, risk = scores.get("measures", {}), scores.get("risk")
    if risk:
        # A site's own AUC is exact. Across sites, only the binned risks can be compared.
        names = TITLES if "sites" in scores or not measures["auc"] else ["calibration_slope"]
        measures = measures | {name: risk[name] for name in names if name in risk}
    elif scores.get("task", "classification") == "classification" or not measures:
        return {}
    return {name: measures[name] for name in TITLES if name in measures}


def headline(scores: Mapping[str, Any]) -> str:
    """Two sentences, of which the first lacks its start. Empty if accuracy is to lead."""
    figures = overall(scores)
    if "false_alarms" in figures:
        return _anomaly_headline(figures, scores["false_alarms_asked"])
    if not (figures and (lead := figures[main_of(figures)])):
        return ""
    text = f"the {TITLES[main_of(figures)]} is {value_of(lead)}"
    if ends := ends_of(lead):
        text += f" (95 % interval {ends})"
    if figures["alone"]:
        text += f", against {value_of(figures['alone'])} for training alone"
    if gain := figures["gain"]:
        is_chance = gain["low"] is None or gain["low"] <= 0 <= gain["high"]
        text += f": a gain of {cell(gain, signed=True)}"
        text += ", which is within chance" if is_chance else ""
    if coverage := figures.get("coverage"):
        return f"{text}. The 90 % intervals hold {100 * coverage['value']:.1f} % of the labels."
    if ratio := figures.get("observed_over_expected"):
        return f"{text}. Observed over expected events is {cell(ratio)}."
    return f"{text}."


def _anomaly_headline(figures: Mapping[str, Figure], asked: float) -> str:
    clauses = []
    if alarms := figures["false_alarms"]:
        share = percent(alarms["value"])
        clauses.append(f"{share} of normal samples raise an alarm, for {100 * asked:g} % asked")
    if found := figures["faults_found"]:
        clauses.append(f"{percent(found['value'])} of faults are found")
    if not clauses:
        return ""
    text = f"{', and '.join(clauses)}."
    if figures["auc"] and figures["alone"]:
        text += f" The AUC is {cell(figures['auc'])}, against {value_of(figures['alone'])} alone."
    return text
