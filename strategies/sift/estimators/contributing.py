"""A site's sums as they are sent: class means, and as much scatter as may leave and fits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from fedsift.models.inputs import Inputs
from fedsift.models.wide_discriminant import WideSums
from fedsift.protocol import Signatures
from fedsift.values import Contribution, Factor, Terms
from strategies.maths import factors
from strategies.sift import config
from strategies.sift.estimators import wide
from strategies.sift.estimators.learner import SiftLearner
from strategies.sift.estimators.sums import Sums
from strategies.site.learner import Fit
from strategies.site.summaries import most_directions
from strategies.statistic import Room


def with_scatters(
    means: dict[str, Contribution],
    inputs: Inputs,
    room: int,
    numbers: Mapping[str, Room],
    ranked: Callable[[Inputs, list[str]], list[str]],
) -> dict[str, Contribution]:
    """Add each modality's scatter to its class means, in no more than `room` bytes together.

    If not all fits, class means come before directions, and both in the order that `ranked` gives.
    """
    widths = {name: inputs.schema.modalities[name].size for name in means if means[name].signature}

    def size(ranks: dict[str, int]) -> int:
        blanks = {
            name: means[name].but(scatter=Factor.blank(widths[name], rank))
            for name, rank in ranks.items()
        }
        return len(Signatures(contributions=blanks).pack())

    allowed = {}
    for name, width in widths.items():
        bare = means[name].but(scatter=Factor.blank(width, 0))
        spare = min(numbers[name].left - bare.numbers, config.SCATTER_SHARE * numbers[name].total)
        if spare >= 0:
            most = min(most_directions(inputs.headcount(name), inputs.fewest(name)), width)
            entries = np.cumsum(width + 1 - np.arange(most))  # of a triangle, and its steps
            allowed[name] = int((entries <= spare).sum())

    ranks = allowed
    if size(allowed) > room:
        ranks = {}
        for name in ranked(inputs, list(allowed)):
            if size(ranks | {name: 0}) <= room:
                ranks[name] = 0
        for name in ranks:
            ranks[name] = factors.rank_within(widths[name], room - size(ranks), allowed[name])

    contributions = {}
    for name, rank in ranks.items():
        rows = inputs.present(name)
        sums = Sums.of(inputs.embeddings(name)[rows], inputs.targets[rows], inputs.schema.labelling)
        contributions[name] = means[name].but(scatter=factors.factor(sums.scatter, rank))
    return contributions


def with_wide(
    contributions: dict[str, Contribution], inputs: Inputs, room: int, numbers: Mapping[str, Room]
) -> dict[str, Contribution]:
    """Add each modality's wide sums, as far as `room` bytes have space left for them."""
    contributions = dict(contributions)
    for name, contribution in contributions.items():
        width, signature = wide.width_of(inputs.schema, name), contribution.signature
        if not (width and signature):
            continue
        rows = inputs.present(name)
        affordable = (
            (numbers[name].left - contribution.numbers) / width - len(signature.classes) - 1
        )
        patients = inputs.headcount(name)
        allowed = math.floor(min(most_directions(patients, inputs.fewest(name)), affordable))
        spare = room - len(Signatures(contributions=contributions).pack())
        rank = wide.rank_within(signature.classes, width, spare, min(allowed, config.WIDE_RANK_UP))
        if rank is not None:
            sums = WideSums.of(inputs.wide(name)[rows], inputs.targets[rows], config.WIDE_ROWS)
            contributions[name] = contribution.but(wide=wide.summary(sums, rank))
    return contributions


def by_impact(inputs: Inputs, terms: Terms, modalities: list[str]) -> list[str]:
    """These modalities, from the highest Shapley value in a model of this site alone."""
    columns = {name: inputs.samples.columns[name] for name in sorted(modalities)}
    samples = replace(inputs.samples, columns=columns)
    nothing = samples.take([], keep_empty=True)
    fit = Fit(SiftLearner("", inputs.of(samples), inputs.of(nothing), terms, {}, {}), {})
    return [fit.branches[index] for index in np.argsort(-fit.impacts(), kind="stable")]
