"""From counts over test samples to the scores in a summary."""

from collections.abc import Sequence
from typing import Any

from fedsift.maths import intervals, metrics
from fedsift.values import FinalScores

Scored = Sequence[tuple[FinalScores, int]]
"""Some sites' counts, each with its number of test samples."""


def score_entries(total: FinalScores, tested: int, comparable: int) -> dict[str, Any]:
    """The scores of summed counts. `comparable` are the test samples at sites with labels."""
    alone_loss, alone_histograms = total.alone_loss, total.alone_histograms
    return {
        "accuracy": metrics.ratio(total.correct, tested),
        "macro_f1": metrics.macro_f1(total.confusion),
        "auc": metrics.auc(total.histograms),
        "rare_recall": metrics.ratio(total.rare_correct, total.rare),
        "majority_accuracy": metrics.ratio(total.majority_correct, comparable),
        "alone_accuracy": metrics.ratio(total.alone_correct, comparable),
        "log_loss": metrics.ratio(total.loss, tested) if total.loss is not None else None,
        "alone_log_loss": None if alone_loss is None else metrics.ratio(alone_loss, comparable),
        "alone_auc": None if alone_histograms is None else metrics.auc(alone_histograms),
        "confusion": total.confusion.tolist(),
    }


def gain_interval(sites: Scored) -> intervals.Interval | None:
    """The interval of the gain over training alone, on these sites' test samples together.

    Where it is not known how many samples were gained, it is the widest that the counts allow.
    """
    tested = sum(count for _, count in sites)
    if not tested:
        return None
    right = alone = gained = 0
    for scores, count in sites:
        right += scores.correct
        alone += scores.alone_correct
        most_gained = min(scores.correct, count - scores.alone_correct)
        gained += most_gained if scores.gained is None else scores.gained
    return intervals.gain(tested, right, alone, gained, design_effect(sites))


def design_effect(sites: Scored) -> float:
    weighted = sum(scores.design_effect * count for scores, count in sites)
    return max(weighted / max(sum(count for _, count in sites), 1), 1.0)
