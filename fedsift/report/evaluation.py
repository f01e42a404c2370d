"""An evaluation, for a terminal."""

from collections.abc import Iterator
from typing import Any

from fedsift.common.words import percent, printable, table

Scores = dict[str, Any]
_RATES = ("sensitivity", "specificity", "precision")


def evaluation_text(found: Scores) -> str:
    return "\n\n".join(_paragraphs(found))


def _paragraphs(found: Scores) -> Iterator[str]:
    groups = found["groups"]
    by_group = ", by group" * bool(groups)
    yield f"Percentages, with 95 % intervals{by_group}."
    yield from _scores(found, "samples")
    if groups and groups["samples"]:
        yield from _scores(groups, "groups")
    if groups and groups["mixed"]:
        yield f"{groups['mixed']} groups have samples of several classes, and no answer as a whole."

    yield (
        f"For a sensitivity of {100 * found['wanted_sensitivity']:g} %, predict with --threshold"
        " CLASS=THRESHOLD.\nIt is chosen on these samples, so check it on others."
    )
    yield table(
        [["class", "threshold", *_RATES]]
        + [
            [name, repr(cut["value"]), *(_cell(cut, key) for key in _RATES)]
            for name, each in found["classes"].items()
            if (cut := each["threshold"])
        ]
    )
    calibration = found["calibration"]
    yield (
        f"Confidence is off by {100 * calibration['error']:.1f} points on average. The Brier score"
        f" is {calibration['brier']:.3f}."
    )
    yield table(
        [["confidence", "right", "answers"]]
        + [
            [percent(each["confidence"]), percent(each["accuracy"]), str(each["answers"])]
            for each in calibration["bins"]
        ]
    )
    if found["unfamiliar"] is not None:
        yield f"{found['unfamiliar']} of {found['samples']} samples are unfamiliar."
    yield "\n".join(f"Note: {printable(note)}" for note in found["notes"])


def _scores(found: Scores, of: str) -> Iterator[str]:
    accuracy = _cell(found | {"accuracy_interval": found["interval"]}, "accuracy")
    yield f"Accuracy on {found['samples']} {of}: {accuracy}"
    yield table(
        [["class", of, *_RATES, "AUC"]]
        + [
            [name, str(each["samples"]), *(_cell(each, key) for key in (*_RATES, "auc"))]
            for name, each in found["classes"].items()
        ]
    )


def _cell(scores: Scores, key: str) -> str:
    if scores[key] is None:
        return "n/a"
    low, high = scores[f"{key}_interval"]
    return f"{100 * scores[key]:.1f} ({100 * low:.1f} to {100 * high:.1f})"
