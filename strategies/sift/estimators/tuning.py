"""Tuning the hyperparameters: each site tries the choices, and their results are added up.

One site has too few samples to choose well, and an unlabelled site has none to choose by.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.maths.labelling import SELDOM
from fedsift.models.experts import expert_logits
from fedsift.models.fusion import Evidence
from strategies.sift import config
from strategies.sift.config import EM_SCHEDULES, MIXES
from strategies.sift.estimators import weighing
from strategies.sift.estimators.site_model import EXPERTS, GAUSSIAN, LINEAR, Pull, SiteModel
from strategies.sift.estimators.unlabelled import Points, adapted
from strategies.sift.estimators.weighing import Mix

_CHECKED = [Mix(*mix) for mix in product(config.SHARPNESSES, config.LOCALS, config.LINEARS)]
_BLIND = [mix for mix in _CHECKED if not mix.local]
"""The mixes that are tried with a site's labels, and without."""
_PLAIN = Mix(config.SHARPNESS, 0, 1)
_PULLS = [Pull(pull, unseen) for pull in config.PULLS for unseen in (0, pull)]


class Hyperparameters(NamedTuple):
    em_schedule: float = 0
    """The position in `EM_SCHEDULES` of how to use unlabelled samples."""
    sharpness: float = config.SHARPNESS
    local_weight: float = config.LOCAL_WEIGHT
    linear_weight: float = 1
    """The mix at a site with labels enough to check it."""
    blind_sharpness: float = config.SHARPNESS
    blind_linear_weight: float = 1
    """At another site, once its unlabelled samples have moved the Gaussians."""
    shared_sharpness: float = config.SHARPNESS
    shared_linear_weight: float = 1
    """At one that has none, and in the shared model."""
    blind_shares: float = 1
    """1 if a site without labels should expect the federation's class shares."""
    pull: float = 0
    unseen_pull: float = 0
    """What those shares are worth at a site with labels. See `Pull`."""
    never_none: float = 0
    """1 if hardly any training sample in the federation has none of the labels."""
    sums_weight: float = 1.0
    encoder_weight: float = 0.0
    encoder_sharpness: float = 1.0


class Rehearsal(NamedTuple):
    """A site's results on its labelled samples, none of which has a part in its own answer."""

    counts: Array
    """Of all samples, of those held out for the rounds, and of those with none of the labels."""
    right: Array
    """For each schedule, the samples that it gets right with every label hidden."""
    blind_losses: Array
    """(schedules, mixes), likewise, with the federation's class shares"""
    share_losses: Array
    """(schedules, 2): with the plain mix, under those shares and under even ones"""
    losses: Array
    """For each mix, in cross-validation"""
    prior_losses: Array
    """For each pull, of the class prior alone"""

    @classmethod
    def blank(cls) -> Self:
        schedules = len(EM_SCHEDULES)
        shapes = 3, schedules, (schedules, len(_BLIND)), (schedules, 2), len(_CHECKED), len(_PULLS)
        return cls(*(np.zeros(shape) for shape in shapes))

    @classmethod
    def unpacked(cls, packed: Array) -> Self:
        blank = cls.blank()
        pieces = np.split(packed.astype("f8"), np.cumsum([array.size for array in blank]))
        return cls(*(piece.reshape(like.shape) for piece, like in zip(pieces, blank, strict=False)))

    def packed(self) -> Array:
        return np.concatenate([array.ravel() for array in self], dtype="f4")


def rehearse(model: SiteModel, unlabelled: Points, uniform: bool, held_out: int) -> Rehearsal:
    result, targets = Rehearsal.blank(), model.targets[model.judged]
    result.counts[:] = len(model.targets), held_out, (~model.targets.any(axis=1)).sum()
    priors = [model.prior_without_each(pull) for pull in _PULLS]
    result.prior_losses[:] = [model.labels.loss(prior, targets) for prior in priors]
    if model.labels.exclusive:
        lacking = config.ABSENCE * np.count_nonzero(~model.seen)
        result.prior_losses[:] += [lacking * (pull.unseen < pull.seen) for pull in _PULLS]

    tried = chunks.some(np.arange(len(targets)), config.TRIED_SHARE * targets.shape[1])
    if model.can_check(uniform):
        evidence, classes = model.held_out(uniform)
        best = _best_pull(result.prior_losses)
        prior, chosen = priors[best][tried][:, classes], targets[tried][:, classes]
        evidence = evidence.take(tried)
        result.losses[:] = weighing.losses(_CHECKED, model, evidence, prior, chosen, _PULLS[best])
    _rehearse_blind(result, model, model.judged[tried], unlabelled, uniform)
    return result


def _rehearse_blind(
    result: Rehearsal, model: SiteModel, rows: Array, unlabelled: Points, uniform: bool
) -> None:
    """Take the site for a new one that knows only the others' sums, and no label."""
    none = np.zeros(len(model.targets), bool)
    posteriors = model.posteriors_from(none)
    if not posteriors:
        return
    even = model.class_prior(uniform=True, blind=True)
    expected = model.class_prior(uniform, blind=True)
    everything = Points.of(model.inputs, model.judged).followed_by(unlabelled)
    if model.labels.exclusive:  # a class that the others lack is missed under any mix
        rows = rows[model.targets[rows] @ even == 0]
    targets, inputs = model.targets[rows], model.inputs

    logits = np.zeros((len(rows), len(model.modalities), len(EXPERTS), targets.shape[1]), "f4")
    for index, name in enumerate(model.modalities):
        linear = expert_logits([model.linear_expert(name, none)], inputs, rows)[:, 0]
        logits[:, index, LINEAR] = linear - model.optimism(name, rows)
    present = np.stack([inputs.present(name)[rows] for name in model.modalities], axis=1)
    evidence = Evidence(logits, present)

    for index, schedule in enumerate(EM_SCHEDULES):
        for name, gaussian in adapted(posteriors, schedule, everything, expected).items():
            scores = gaussian.apply(inputs.embeddings(name)[rows])
            logits[:, model.modalities.index(name), GAUSSIAN] = scores
        result.blind_losses[index] = weighing.losses(_BLIND, model, evidence, expected, targets)
        mix = _likeliest(result.blind_losses[index], _BLIND)
        result.share_losses[index] = [
            weighing.losses([_PLAIN], model, evidence, prior, targets)[0]
            for prior in (expected, even)
        ]

        weights = evidence.shares()[..., None] * weighing.weights_of(mix, model)
        is_even = result.share_losses[index].argmin()
        fused = np.einsum("nmec,nme->nc", logits, weights) + (even if is_even else expected)
        result.right[index] = targets[np.arange(len(rows)), fused.argmax(axis=1)].sum()


def _best_pull(losses: Array) -> int:
    return int(np.flatnonzero(losses <= losses.min() + config.LEVEL_PULL)[-1])


def _likeliest(losses: Array, mixes: Sequence[Mix]) -> Mix:
    """The mean of the mixes that have about the least loss, and lie near the linear model alone."""
    usual = np.array([config.SHARPNESS, 1, 1])
    costs = losses + config.SHARPNESS_COST * np.abs(mixes / usual - [0, 0, 1]).sum(axis=1)
    mean = np.average(mixes, axis=0, weights=np.exp((costs.min() - costs) / config.MIX_DOUBT))
    return Mix(*(mean * (mean > config.LEAST_WEIGHT * usual)).round(2).tolist())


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
    sites. If none does, one that is level with the first wins by a clearly smaller loss.
    """
    results = Rehearsal.unpacked(total)
    samples, _, without_labels = results.counts
    pull, unseen_pull = _PULLS[_best_pull(results.prior_losses) if samples else 0]
    never_none = float(without_labels < SELDOM * samples)
    chosen = Hyperparameters(never_none=never_none, pull=pull, unseen_pull=unseen_pull)
    if results.losses.any():
        sharpness, local, linear = _likeliest(results.losses, _CHECKED)
        chosen = chosen._replace(sharpness=sharpness, local_weight=local, linear_weight=linear)
    if not results.share_losses.any():
        return chosen

    *squared_gains, sites = total[-1 - len(EM_SCHEDULES) :]
    gains, least_losses = results.right - results.right[0], results.blind_losses.min(axis=1)
    margins = gains - np.sqrt((squared_gains - gains**2 / max(sites, 1)).clip(0))
    if margins.max() > 0:
        schedule = int(margins.argmax())
    else:
        is_level = gains >= -config.LEVEL * samples
        is_better = least_losses < (1 - config.LEVEL_LOSS) * least_losses[0]
        schedule = int(np.where(is_level & is_better, least_losses, np.inf).argmin())
    is_even = results.share_losses[schedule].argmin()
    chosen = chosen._replace(em_schedule=schedule, blind_shares=float(not is_even))
    if not results.blind_losses.any():  # the sites were too small to send them
        return chosen
    blind, shared = (_likeliest(results.blind_losses[row], _BLIND) for row in (schedule, 0))
    return chosen._replace(
        blind_sharpness=blind.sharpness,
        blind_linear_weight=blind.linear,
        shared_sharpness=shared.sharpness,
        shared_linear_weight=shared.linear,
    )


def can_judge_rounds(total: Array) -> bool:
    """Whether any site has held-out samples by which to tell if rounds help."""
    _, held_out, _ = Rehearsal.unpacked(total).counts
    return bool(held_out)


def after_round(trials: Sequence[Array], before: Hyperparameters) -> tuple[Hyperparameters, float]:
    """The hyperparameters with the best mix, and that mix's lead in standard errors.

    Each trial is a site's `round_trials`. The lead is McNemar's statistic on the samples that a mix
    puts right and wrong: (right - wrong) / sqrt(right + wrong).
    """
    mended, broken, losses = _sound(trials, (3, len(MIXES))).sum(axis=0)
    leads = (mended - broken) / np.sqrt(np.maximum(mended + broken, 1))
    best = int(np.argmax(np.where(leads >= config.CLEAR_LEAD, mended - broken, 0)))
    sums_weight, encoder_weight = MIXES[best]
    after = before._replace(
        sums_weight=sums_weight,
        encoder_weight=encoder_weight,
        encoder_sharpness=config.ENCODER_SHARPNESSES[losses.argmin()],
    )
    return after, float(leads.max())


def _sound(trials: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The trials that have this shape and no negative number, stacked."""
    sound = [numbers for numbers in trials if numbers.shape == shape and numbers.min() >= 0]
    return np.array(sound, "f8").reshape(-1, *shape)
