"""Tuning the hyperparameters: each site tries the choices, and their results are added up.

One site has too few samples to choose well, and an unlabelled site has none to choose by.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.labelling import SELDOM
from strategies.sift import config
from strategies.sift.config import EM_SCHEDULES, MIXES, SHARPNESSES
from strategies.sift.estimators.site_model import SiteModel
from strategies.sift.estimators.unlabelled import Points, adapted, scores


class Hyperparameters(NamedTuple):
    em_schedule: float = 0
    """The position in `EM_SCHEDULES` of how to use unlabelled samples."""
    sharpness: float = config.SHARPNESS
    blind_sharpness: float = config.SHARPNESS
    blind_shares: float = 1
    """At a site without labels: the sharpness, and 1 to expect the federation's class shares."""
    never_none: float = 0
    """1 if hardly any training sample in the federation has none of the labels."""
    sums_weight: float = 1.0
    encoder_weight: float = 0.0


class Rehearsal(NamedTuple):
    """A site's results from the other sites' sums alone, on its labelled samples."""

    counts: Array
    """Of all samples, of those held out for the rounds, and of those with none of the labels."""
    right: Array
    """For each schedule, the samples that it gets right with every label hidden."""
    blind_losses: Array
    """(schedules, 2, sharpnesses), likewise: with even class shares, and with the federation's"""
    losses: Array
    """For each sharpness, with the site's other labels as the class prior"""

    @classmethod
    def blank(cls) -> Self:
        schedules, sharpnesses = len(EM_SCHEDULES), len(SHARPNESSES)
        shapes = (3,), (schedules,), (schedules, 2, sharpnesses), (sharpnesses,)
        return cls(*(np.zeros(shape) for shape in shapes))

    @classmethod
    def unpacked(cls, packed: Array) -> Self:
        blank = cls.blank()
        pieces = np.split(packed.astype("f8"), np.cumsum([array.size for array in blank]))
        return cls(*(piece.reshape(like.shape) for piece, like in zip(pieces, blank, strict=False)))

    def packed(self) -> Array:
        return np.concatenate([array.ravel() for array in self], dtype="f4")


def rehearse(model: SiteModel, unlabelled: Points, uniform: bool, held_out: int) -> Rehearsal:
    """Take a labelled site for a new one that knows only the others' sums, and no label."""
    result, targets = Rehearsal.blank(), model.targets[model.judged]
    result.counts[:] = len(model.targets), held_out, (~model.targets.any(axis=1)).sum()
    posteriors = model.posteriors_from(np.zeros(len(model.targets), bool))
    if not posteriors:
        return result
    even = model.class_prior(uniform=True, blind=True)
    expected = model.class_prior(uniform, blind=True)
    judged = Points.of(model.inputs, model.judged)
    everything = judged.followed_by(unlabelled)

    def losses(logits: Array, prior: Array) -> list[float]:
        return [
            max(model.labels.loss(factor * logits + prior, targets), 0) for factor in SHARPNESSES
        ]

    for index, schedule in enumerate(EM_SCHEDULES):
        logits = scores(adapted(posteriors, schedule, everything, expected), judged)
        result.blind_losses[index] = [losses(logits, even), losses(logits, expected)]
        shares, sharpness = divmod(result.blind_losses[index].argmin(), len(SHARPNESSES))
        answers = (SHARPNESSES[sharpness] * logits + (expected if shares else even)).argmax(axis=1)
        result.right[index] = targets[np.arange(len(targets)), answers].sum()
        if not schedule.steps:
            result.losses[:] = losses(logits, model.prior_without_each(uniform))
    return result


def tally(rehearsals: Sequence[Array]) -> Array:
    """What adds up over sites: the packed rehearsals, each schedule's squared gain, and a one."""
    size = Rehearsal.blank().packed().size
    total = np.zeros(size + len(EM_SCHEDULES) + 1)
    for packed in _sound(rehearsals, (size,)):
        right = Rehearsal.unpacked(packed).right
        total += np.r_[packed, (right - right[0]) ** 2, 1]
    return total


def tuned(total: Array) -> Hyperparameters:
    """The hyperparameters that a tally calls for.

    A schedule wins if it beats the first by more than the standard error of its gain over the
    sites. If none does, the least loss decides among those that are level with the first.
    """
    (samples, _, without_labels), right, blind_losses, losses = Rehearsal.unpacked(total)
    chosen = Hyperparameters(never_none=float(without_labels < SELDOM * samples))
    if not losses.any():
        return chosen

    *squared_gains, sites = total[-1 - len(EM_SCHEDULES) :]
    gains = right - right[0]
    margins = gains - np.sqrt((squared_gains - gains**2 / max(sites, 1)).clip(0))
    if margins.max() > 0:
        schedule = int(margins.argmax())
    else:
        is_level = gains >= -config.LEVEL * samples
        schedule = int(np.where(is_level, blind_losses.min(axis=(1, 2)), np.inf).argmin())
    shares, sharpness = divmod(int(blind_losses[schedule].argmin()), len(SHARPNESSES))
    return chosen._replace(
        em_schedule=schedule,
        sharpness=float(SHARPNESSES[losses.argmin()]),
        blind_sharpness=float(SHARPNESSES[sharpness]),
        blind_shares=shares,
    )


def can_judge_rounds(total: Array) -> bool:
    """Whether any site has held-out samples by which to tell if rounds help."""
    _, held_out, _ = Rehearsal.unpacked(total).counts
    return bool(held_out)


def after_round(trials: Sequence[Array], before: Hyperparameters) -> tuple[Hyperparameters, float]:
    """The hyperparameters with the best mix, and that mix's lead in standard errors.

    Each trial is (2, mixes): the held-out samples that a mix puts right, and those that it puts
    wrong. The lead is McNemar's statistic, (right - wrong) / sqrt(right + wrong).
    """
    mended, broken = _sound(trials, (2, len(MIXES))).sum(axis=0)
    leads = (mended - broken) / np.sqrt(np.maximum(mended + broken, 1))
    best = int(np.argmax(np.where(leads >= config.CLEAR_LEAD, mended - broken, 0)))
    sums_weight, encoder_weight = MIXES[best]
    return before._replace(sums_weight=sums_weight, encoder_weight=encoder_weight), float(
        leads.max()
    )


def _sound(trials: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The trials that have this shape and no negative number, stacked."""
    sound = [numbers for numbers in trials if numbers.shape == shape and numbers.min() >= 0]
    return np.array(sound, "f8").reshape(-1, *shape)
