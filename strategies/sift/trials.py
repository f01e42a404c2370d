"""What sites try on their training samples, and the advice that the coordinator draws from it.

One site has too few samples to choose well, and an unlabelled site has none to choose by.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.labelling import SELDOM
from fedsift.models.inputs import Inputs
from strategies.sift.knowledge import Knowledge
from strategies.sift.unlabelled import SHARPNESS, WAYS, Points, adapted, scores

SHARPNESSES = SHARPNESS * 1.5 ** np.arange(-3, 8)
LEVEL = 0.01
"""A way that loses no more than this share of the answers is level."""
MIXES = ((1.0, 0.0), (1.0, 0.5), (1.0, 1.0), (0.6, 0.5), (0.6, 1.0))
"""Weights of the model from the sums, and of the encoders that rounds train."""
CLEAR = 3.0
"""The standard errors by which a mix must beat the first. Several are tried in every round."""
PROGRESS, PATIENCE = 0.25, 3
"""Rounds go on while that lead grows by the first, within as many rounds as the second."""


class Advice(NamedTuple):
    way: float = 0
    """The position in `WAYS` of how to use unlabelled samples."""
    sharpness: float = SHARPNESS
    blind: float = SHARPNESS
    shares: float = 1
    """At a site without labels: the sharpness, and 1 to expect the federation's class shares."""
    never_none: float = 0
    """1 if hardly any training sample in the federation has none of the labels."""
    sums: float = 1.0
    encoders: float = 0.0


class Rehearsal(NamedTuple):
    """A site's results from the other sites' sums alone, on its labelled samples."""

    counts: Array
    """Of all samples, of those held out for the rounds, and of those with none of the labels."""
    right: Array
    """For each way, the samples that it gets right with every label hidden."""
    blind_losses: Array
    """(ways, 2, sharpnesses), likewise: with even class shares, and with the federation's"""
    losses: Array
    """For each sharpness, with the site's other labels as the class prior"""

    @classmethod
    def blank(cls) -> Self:
        ways, grid = len(WAYS), len(SHARPNESSES)
        shapes = (3,), (ways,), (ways, 2, grid), (grid,)
        return cls(*(np.zeros(shape) for shape in shapes))

    @classmethod
    def unpacked(cls, packed: Array) -> Self:
        blank = cls.blank()
        pieces = np.split(packed.astype("f8"), np.cumsum([each.size for each in blank]))
        return cls(*(piece.reshape(like.shape) for piece, like in zip(pieces, blank, strict=False)))

    def packed(self) -> Array:
        return np.concatenate([each.ravel() for each in self], dtype="f4")


def rehearse(
    known: Knowledge, unlabelled: tuple[Inputs, Array], uniform: bool, held_out: int
) -> Rehearsal:
    """Take a labelled site for a new one that knows only the others' sums, and no label."""
    found, labels, targets = Rehearsal.blank(), known.labels, known.targets[known.judged]
    found.counts[:] = len(known.targets), held_out, (~known.targets.any(axis=1)).sum()
    if not (beliefs := known.beliefs(np.zeros(len(known.targets), bool))):
        return found
    priors = [known.class_prior(each, blind=True) for each in (True, uniform)]
    asked = Points.of((known.inputs, known.judged))
    everything = Points.of((known.inputs, known.judged), unlabelled)

    def losses(logits: Array, prior: Array) -> list[float]:
        return [max(labels.loss(each * logits + prior, targets), 0) for each in SHARPNESSES]

    for index, way in enumerate(WAYS):
        logits = scores(adapted(beliefs, way, everything, priors[1], labels), asked, labels)
        found.blind_losses[index] = [losses(logits, prior) for prior in priors]
        shares, sharpness = divmod(found.blind_losses[index].argmin(), len(SHARPNESSES))
        answers = (SHARPNESSES[sharpness] * logits + priors[shares]).argmax(axis=1)
        found.right[index] = targets[np.arange(len(targets)), answers].sum()
        if not way.steps:
            found.losses[:] = losses(logits, known.prior_without_each(uniform))
    return found


def after_rehearsal(trials: Sequence[Array]) -> tuple[Advice, bool]:
    sound = _table(trials, Rehearsal.blank().packed().shape)
    return advised(sum(map(tallied, sound), tallied(None)))


def tallied(trial: Array | None) -> Array:
    """What adds up over sites: a rehearsal, the squares of each way's gain, and a one."""
    packed = Rehearsal.blank().packed() if trial is None else trial
    right = Rehearsal.unpacked(packed).right
    return np.r_[packed.astype("f8"), (right - right[0]) ** 2, trial is not None]


def advised(total: Array) -> tuple[Advice, bool]:
    """The advice, and whether any site can tell if rounds help.

    A way wins if it beats the plain one by more than the standard error of its gain over the sites.
    If none does, the least loss decides among those that are level with the plain one.
    """
    (samples, held_out, with_none), right, blind, losses = Rehearsal.unpacked(total)
    advice = Advice(never_none=float(with_none < SELDOM * samples))
    if losses.any():
        gains, squares, sites = right - right[0], total[-1 - len(WAYS) : -1], max(total[-1], 1)
        margins = gains - np.sqrt((squares - gains**2 / sites).clip(0))
        least_loss = np.where(gains >= -LEVEL * samples, blind.min(axis=(1, 2)), np.inf).argmin()
        way = int(margins.argmax() if margins.max() > 0 else least_loss)
        shares, sharpness = divmod(int(blind[way].argmin()), len(SHARPNESSES))
        advice = advice._replace(
            way=way,
            sharpness=float(SHARPNESSES[losses.argmin()]),
            blind=float(SHARPNESSES[sharpness]),
            shares=shares,
        )
    return advice, bool(held_out)


def after_round(trials: Sequence[Array], advice: Advice) -> tuple[Advice, float]:
    """The advice with the best mix, and that mix's lead in standard errors.

    Each trial is (2, mixes): the held-out samples that a mix puts right, and those that it puts
    wrong. The lead is McNemar's statistic, (right - wrong) / sqrt(right + wrong).
    """
    mended, broken = _table(trials, (2, len(MIXES))).sum(axis=0)
    leads = (mended - broken) / np.sqrt(np.maximum(mended + broken, 1))
    best = int(np.argmax(np.where(leads >= CLEAR, mended - broken, 0)))
    return advice._replace(sums=MIXES[best][0], encoders=MIXES[best][1]), float(leads.max())


def _table(trials: Sequence[Array], shape: tuple[int, ...]) -> Array:
    sound = [each for each in trials if each.shape == shape and each.min() >= 0]
    return np.array(sound, "f8").reshape(-1, *shape)
