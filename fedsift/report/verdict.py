"""What scores come to once chance is allowed for. A summary and a site's results share the keys."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedsift.common.words import points
from fedsift.maths import intervals

Scores = Mapping[str, Any]
WEAK = 2 / 3
"""A class that is found less often than this is named in the headline."""
_NAMED = 3


class Recall(NamedTuple):
    name: str
    found: int
    samples: int
    interval: intervals.Interval | None

    @property
    def share(self) -> float | None:
        return self.found / self.samples if self.samples else None

    @property
    def weak(self) -> bool:
        return self.found < WEAK * self.samples


def recalls(scores: Scores) -> list[Recall]:
    """The weakest first, and classes with no test sample last."""
    cells, effect = np.array(scores["confusion"], int), scores.get("design_effect", 1)
    if not cells.size:
        return []
    found, samples = (
        (cells[:, 1, 1], cells[:, 1].sum(axis=1))
        if cells.ndim == 3
        else (cells.diagonal(), cells.sum(1))
    )
    each = [
        Recall(name, k, n, intervals.wilson(k / n, max(n / effect, 1)) if n else None)
        for name, k, n in zip(scores["classes"], found.tolist(), samples.tolist(), strict=True)
    ]
    return sorted(each, key=lambda recall: (not recall.samples, recall.share or 0))


def gain_interval(scores: Scores, tested: int) -> intervals.Interval:
    """Earlier versions kept none, so theirs is the widest that their counts allow."""
    if kept := scores.get("gain_interval"):
        return kept[0], kept[1]
    right, alone = (round(scores[key] * tested) for key in ("accuracy", "alone_accuracy"))
    return intervals.gain(tested, right, alone, None)


def gain_words(gain: float, interval: intervals.Interval) -> str:
    low, high = interval
    chance = ", which is within chance" * (low <= 0 <= high)
    return f"{points(gain)} points (95 % interval {points(low)} to {points(high)}){chance}"


def missed_words(scores: Scores) -> str:
    """With a space before it, if there is anything to say."""
    weak = [each for each in recalls(scores) if each.weak]
    said = [
        f" {each.name!r} is {'mostly' if 2 * each.found < each.samples else 'often'} missed:"
        f" {each.found} of {each.samples} are found."
        for each in weak[:_NAMED]
    ]
    return "".join(said) + f" So are {len(weak) - _NAMED} more classes." * (len(weak) > _NAMED)
