"""Formatting the result of `fedsift evaluate` for a terminal."""

from collections.abc import Iterator
from typing import Any

from fedsift.common.words import percent, printable, table
from fedsift.report import figures

Scores = dict[str, Any]
_RATES = ("sensitivity", "specificity", "precision")


def evaluation_text(evaluation: Scores) -> str:
    return "\n\n".join(_paragraphs(evaluation))


def _paragraphs(evaluation: Scores) -> Iterator[str]:
    if "classes" in evaluation:
        yield from _of_classes(evaluation)
    if measures := evaluation.get("measures"):
        yield f"On {evaluation['samples']} samples, with 95 % intervals:"
        names = [name for name in figures.TITLES if name in measures]
        yield table([[figures.TITLES[name], figures.named_cell(measures, name)] for name in names])
    if evaluation["unfamiliar"] is not None:
        yield f"{evaluation['unfamiliar']} of {evaluation['samples']} samples are unfamiliar."
    yield "\n".join(f"Note: {printable(note)}" for note in evaluation["notes"])


def _of_classes(evaluation: Scores) -> Iterator[str]:
    groups = evaluation["groups"]
    by_group = ", by group" if groups else ""
    yield f"Percentages, with 95 % intervals{by_group}."
    yield from _scores(evaluation, "samples")
    if groups and groups["samples"]:
        yield from _scores(groups, "groups")
    if groups and groups["mixed"]:
        yield f"{groups['mixed']} groups have samples of several classes, and no answer as a whole."
    yield from _thresholds(evaluation)
    yield from _calibration(evaluation["calibration"])


def _scores(scores: Scores, unit: str) -> Iterator[str]:
    """The accuracy and a table of the classes. `unit` is "samples" or "groups"."""
    accuracy = _cell(scores | {"accuracy_interval": scores["interval"]}, "accuracy")
    yield f"Accuracy on {scores['samples']} {unit}: {accuracy}"
    rows = [["class", unit, *_RATES, "AUC"]]
    for name, class_scores in scores["classes"].items():
        cells = [_cell(class_scores, key) for key in (*_RATES, "auc")]
        rows.append([name, str(class_scores["samples"]), *cells])
    yield table(rows)


def _thresholds(evaluation: Scores) -> Iterator[str]:
    yield (
        f"For a sensitivity of {100 * evaluation['wanted_sensitivity']:g} %, predict with"
        " --threshold CLASS=THRESHOLD.\nIt is chosen on these samples, so check it on others."
    )
    rows = [["class", "threshold", *_RATES]]
    for name, class_scores in evaluation["classes"].items():
        if threshold := class_scores["threshold"]:
            cells = [_cell(threshold, key) for key in _RATES]
            rows.append([name, repr(threshold["value"]), *cells])
    yield table(rows)


def _calibration(calibration: Scores) -> Iterator[str]:
    yield (
        f"Confidence is off by {100 * calibration['error']:.1f} points on average. The Brier score"
        f" is {calibration['brier']:.3f}."
    )
    rows = [["confidence", "right", "answers"]]
    for bin in calibration["bins"]:
        rows.append([percent(bin["confidence"]), percent(bin["accuracy"]), str(bin["answers"])])
    yield table(rows)


def _cell(scores: Scores, key: str) -> str:
    """A score with its interval, in per cent: "53.8 (29.1 to 76.8)"."""
    if scores[key] is None:
        return "n/a"
    low, high = scores[f"{key}_interval"]
    return f"{100 * scores[key]:.1f} ({100 * low:.1f} to {100 * high:.1f})"
