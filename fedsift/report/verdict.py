"""Recalls and gains with their intervals, from a run's summary or a site's results alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedsift.common.words import points
from fedsift.maths import intervals

Scores = Mapping[str, Any]
_WEAK_RECALL = 2 / 3
"""A class with a lower recall than this is named in the headline."""
_MAX_NAMES = 3


class Recall(NamedTuple):
    name: str
    hits: int
    samples: int
    interval: intervals.Interval | None

    @property
    def share(self) -> float | None:
        return self.hits / self.samples if self.samples else None

    @property
    def weak(self) -> bool:
        return self.hits < _WEAK_RECALL * self.samples


def recalls(scores: Scores) -> list[Recall]:
    """Each class's recall, the weakest first. Classes with no test sample come last."""
    confusion = np.array(scores["confusion"], int)
    if not (confusion.size and scores["classes"]):
        return []
    if confusion.ndim == 3:  # multi-label: (class, true, predicted)
        true_positives = confusion[:, 1, 1].tolist()
        positives = confusion[:, 1].sum(axis=1).tolist()
    else:
        true_positives = confusion.diagonal().tolist()
        positives = confusion.sum(axis=1).tolist()
    design_effect = scores.get("design_effect", 1)
    class_recalls = []
    for name, hits, samples in zip(scores["classes"], true_positives, positives, strict=True):
        effective_samples = max(samples / design_effect, 1)
        interval = intervals.wilson(hits / samples, effective_samples) if samples else None
        class_recalls.append(Recall(name, hits, samples, interval))
    return sorted(class_recalls, key=lambda recall: (not recall.samples, recall.share or 0))


def gain_interval(scores: Scores, tested: int) -> intervals.Interval:
    """The stored interval of the gain over training alone, or else the widest the counts allow."""
    if stored := scores.get("gain_interval"):
        return stored[0], stored[1]
    correct = round(scores["accuracy"] * tested)
    alone_correct = round(scores["alone_accuracy"] * tested)
    return intervals.gain(tested, correct, alone_correct, None)


def gain_words(gain: float, interval: intervals.Interval) -> str:
    """A gain and its interval in words, with a remark if the interval holds zero."""
    low, high = interval
    chance = ", which is within chance" if low <= 0 <= high else ""
    return f"{points(gain)} points (95 % interval {points(low)} to {points(high)}){chance}"


def missed_words(scores: Scores) -> str:
    """Sentences on the classes with a weak recall, if any, each with a space before it."""
    weak = [recall for recall in recalls(scores) if recall.weak]
    text = ""
    for name, hits, samples, _ in weak[:_MAX_NAMES]:
        how_often = "mostly" if 2 * hits < samples else "often"
        text += f" {name!r} is {how_often} missed: {hits} of {samples} are found."
    if len(weak) > _MAX_NAMES:
        more = len(weak) - _MAX_NAMES
        text += f" So are {more} more classes." if more > 1 else " So is one more class."
    return text
