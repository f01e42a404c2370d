"""Finding sites whose labels disagree with the others', from their sums.

For two classes, a site's *agreement* is how much of the usual gap between their means it shows:
one if all of it, none if its labels are shuffled, and minus one if the two are swapped. The usual
means are medians over sites, so a few wrong sites do not move them.
"""

from collections.abc import Mapping
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.schema.frame import floored
from fedsift.values import Contribution, Schema
from strategies.sift import config
from strategies.sift.estimators.sums import Sums

Contributions = Mapping[str, Mapping[str, Contribution]]
"""By site, and then by modality."""


class Usual(NamedTuple):
    """What most sites show in one modality."""

    means: Array
    is_common: Array
    """For each side, whether enough sites have it."""
    within: Array
    directions: Array
    """The means times the inverse of a shrunken `within`, as a linear discriminant has them."""


def at_odds(contributions: Contributions, schema: Schema) -> dict[str, str]:
    """The sites whose labels clearly disagree, each with how."""
    sites, pairs = sorted(contributions), _pairs(schema)
    if len(sites) < config.FEWEST_TO_COMPARE or not len(pairs):
        return {}
    totals = np.zeros((3, len(sites), len(pairs)))
    usuals = {}
    for name in schema.modalities:
        sent = [contributions[site].get(name) for site in sites]
        if found := _usual(sent, schema):
            usuals[name] = found
            totals += _compared(sent, schema, found, pairs)
    shown, usual, variances = totals
    # Pairs that share a class share its error, but no more than that.
    compared = np.count_nonzero(usual, axis=1, keepdims=True).clip(1)
    of_all = np.sqrt(variances).sum(axis=1, keepdims=True) ** 2 / np.sqrt(compared)
    all_shown, all_usual = totals[:2].sum(axis=2, keepdims=True)

    causes = {}
    for row in np.flatnonzero(
        _stand_out(all_shown, all_usual, of_all, below=config.LEAST_AGREEMENT)
    ):
        causes[sites[row]] = "its classes do not differ as they do at the other sites"
    swapped = _stand_out(shown, usual, variances, below=config.SWAPPED)
    for row in np.flatnonzero(swapped.any(axis=1)):
        gains = np.where(swapped[row], -shown[row], 0)
        best = _best_gain(contributions[sites[row]], schema, usuals)
        if gains.max() >= config.BY_SWAP * best:
            first, second = pairs[gains.argmax()]
            causes[sites[row]] = f"it seems to have {_named(schema, first, second)} swapped"
    return causes if 2 * len(causes) < len(sites) else {}


def _pairs(schema: Schema) -> Array:
    """(pairs, 2): the sides that are compared."""
    classes = range(len(schema.classes))
    if schema.multi_label:
        return np.array([(label, label + len(classes)) for label in classes])
    return np.array([*(combinations(classes, 2) if len(classes) <= 32 else pairwise(classes))])


def _named(schema: Schema, first: int, second: int) -> str:
    if schema.multi_label:
        return f"yes and no for {schema.classes[first]!r}"
    return f"{schema.classes[first]!r} and {schema.classes[second]!r}"


def _usual(contributions: list[Contribution | None], schema: Schema) -> Usual | None:
    signed = [sent for sent in contributions if sent and sent.signature and sent.scatter]
    step = -(-len(signed) // config.REFERENCE_SITES) or 1
    reference = [sums for sent in signed[::step] if (sums := Sums.received(sent, schema))]
    if len(reference) < config.FEWEST_TO_COMPARE:
        return None

    counts = np.array([sums.counts for sums in reference])
    means = np.array([sums.means for sums in reference])
    is_common = (counts > 0).sum(axis=0) >= config.FEWEST_TO_COMPARE
    usual = np.zeros(means.shape[1:])
    for side in np.flatnonzero(is_common):
        usual[side] = np.median(means[counts[:, side] > 0, side], axis=0)
    within = sum(sums.scatter for sums in reference) / counts.sum()
    of_means = np.mean((means - usual)[counts > 0] ** 2, axis=0)
    ridge = np.diag(floored(within.diagonal() + of_means))
    directions = np.linalg.solve(within + config.AGREEMENT_SHRINKAGE * ridge, usual.T).T
    return Usual(usual, is_common, within, directions)


def _compared(
    contributions: list[Contribution | None], schema: Schema, usual: Usual, pairs: Array
) -> Array:
    """(3, sites, pairs), along each usual gap: the site's gap, the usual one, and the variance."""
    first, second = pairs.T
    gaps = usual.means[first] - usual.means[second]
    axes = usual.directions[first] - usual.directions[second]
    axes *= (usual.is_common[first] & usual.is_common[second])[:, None]
    lengths, spreads = (axes * gaps).sum(axis=1), (axes @ usual.within * axes).sum(axis=1)

    result = np.zeros((3, len(contributions), len(pairs)))
    for row, sent in enumerate(contributions):
        if sent and (sides := Sums.class_means(sent, schema)):
            site_counts, site_means = sides
            has_both = (site_counts[pairs] > 0).all(axis=1)
            shown = ((site_means[first] - site_means[second]) * axes).sum(axis=1)
            variances = spreads * (1 / site_counts[pairs].clip(1)).sum(axis=1)
            result[:, row] = np.array([shown, lengths, variances]) * has_both
    return result


def _best_gain(sent: Mapping[str, Contribution], schema: Schema, usuals: dict[str, Usual]) -> float:
    """How much more of the usual gaps a site would show, were its classes named in the best way.

    A sensor that is worn in another way moves many classes at once, which no single swap undoes.
    """
    from scipy.optimize import linear_sum_assignment

    if schema.multi_label:
        return 0.0
    fits = np.zeros((len(schema.classes),) * 2)
    held = np.zeros(len(fits), bool)
    for name, usual in usuals.items():
        if name in sent and (sides := Sums.class_means(sent[name], schema)):
            counts, means = sides
            has = (counts > 0) & usual.is_common
            fits[np.ix_(has, has)] += means[has] @ usual.directions[has].T
            held |= has
    fits = fits[np.ix_(held, held)]
    return float(fits[linear_sum_assignment(fits, maximize=True)].sum() - fits.trace())


def _stand_out(shown: Array, usual: Array, variances: Array, below: float) -> Array:
    """(sites, columns): an agreement is under `below`, and lower than sites or chance explain."""
    flagged = np.zeros(shown.shape, bool)
    for column in range(shown.shape[1]):
        rows = np.flatnonzero(usual[:, column] > 0)
        if len(rows) < config.FEWEST_TO_COMPARE:
            continue
        agreements = shown[rows, column] / usual[rows, column]
        if np.median(agreements) <= 0:
            continue
        # Several wrong sites would pass for the way in which sites differ, and hide each other.
        sound = agreements[agreements >= below * np.median(agreements)]
        middle = np.median(sound)
        of_sites = 1.48 * np.median(np.abs(sound - middle))
        errors = np.sqrt(variances[rows, column] / usual[rows, column] ** 2 + of_sites**2)
        is_far = middle - agreements > config.CLEAR_DISAGREEMENT * errors
        flagged[rows, column] = is_far & (agreements < below * middle)
    return flagged
