"""Whether a new model is clearly worse than the one that it would replace."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import percent
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.inference.deciding import Decider
from fedsift.inference.predictor import Predictions, answer
from fedsift.maths import intervals
from fedsift.models.model import Model
from fedsift.scores.ratios import Ratio, figure

MARGIN = 0.02
WIDE_MARGIN = 0.15
"""The share of samples that a new model may lose beyond chance. The wide one is for a model that
must answer for classes which the samples lack, and for alarms, which are meant to be traded."""
LOSS_MARGIN = 0.05
"""Of two classes, the share by which the log loss may grow. A rare one hardly moves accuracy."""


class _Trial(NamedTuple):
    what: str
    old: Array
    new: Array
    """Which samples each model gets right."""
    margin: float


def why_worse(new: Model, old: Model, samples: Samples) -> str | None:
    """In words, if it is worse on these labelled samples by more than chance and a margin."""
    is_comparable = new.reading.task == old.reading.task and not new.reading.has_outcomes
    if not (is_comparable and len(samples)):
        return None
    samples = replace(samples, problems=[])
    try:
        before = answer(old, samples, Decider(old))
    except UserError:  # the data has changed so much that the old model is of no use
        return None
    after = answer(new, samples, Decider(new))

    effect = intervals.design_effect(
        hits(after, samples) * 1.0 - hits(before, samples), samples.units
    )
    for what, old_hits, new_hits, margin in _trials(new, old, before, after, samples):
        count, gained = len(old_hits), int((new_hits & ~old_hits).sum())
        if (
            count
            and intervals.gain(count, new_hits.sum(), old_hits.sum(), gained, effect)[1] < -margin
        ):
            return (
                f"gets {percent(new_hits.mean())} of {count} {what} right, against"
                f" {percent(old_hits.mean())}"
            )
    if new.schema_.has_two_classes and new.classes and new.classes == old.classes:
        return _why_less_sure(before, after, samples.targets(new.classes), samples.units)
    return None


def hits(predictions: Predictions, samples: Samples) -> Array:
    """Which samples get their own labels, also where the model lacks one of those."""
    pairs = zip(predictions.labels, samples.labels, strict=True)
    return np.array(
        [given == "|".join(true) or {*given.split("|")} == {*true} for given, true in pairs]
    )


def _trials(
    new: Model, old: Model, before: Predictions, after: Predictions, samples: Samples
) -> Iterator[_Trial]:
    old_hits, new_hits = hits(before, samples), hits(after, samples)
    if new.classes:
        expects_others = new.origin.terms.training.prior == "uniform" or new.classes != old.classes
        is_partial = expects_others and len(samples.classes) < len(new.classes)
        yield _Trial("samples", old_hits, new_hits, WIDE_MARGIN if is_partial else MARGIN)
        return
    is_fault = samples.truth[:, 1] > 0
    yield _Trial("normal samples", old_hits[~is_fault], new_hits[~is_fault], WIDE_MARGIN)
    yield _Trial("faults", old_hits[is_fault], new_hits[is_fault], WIDE_MARGIN)


def _why_less_sure(
    before: Predictions, after: Predictions, targets: Array, units: Array
) -> str | None:
    old, new = (-np.log(given.probabilities[targets].clip(0.01)) for given in (before, after))
    growth = figure(Ratio(new - old, np.ones(len(old))).sums(units), "plain")
    if growth and (growth["low"] or 0) > LOSS_MARGIN * max(old.mean(), 0.2):
        return f"has a log loss of {new.mean():.2f} on {len(old)} samples, against {old.mean():.2f}"
    return None
