"""The frame: the scales and the space in which every site works, so that their sums can be added.

No one site can bend it. Each channel's mean and variance are pooled over the sites near the median
site. A site that lies far off is taken to use other units, and scales that channel by itself.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np

from fedsift.common.records import Array
from fedsift.values import Moments, Shape

LIMIT = 50.0
"""A value this many deviations from the mean is taken as missing."""
ODD = 6.0
"""A channel is in other units if both its spread and its size are this many times the usual."""
SHIFTED = 20.0
"""Or if its mean lies this many deviations from the usual one, as kelvins do from Celsius."""
LENIENT = 16.0
"""On both, where sites may differ that much because they hold different classes."""
TABLE_WIDTH = 256
WIDEST = 512


# ---- Scales ----


def moments(values: Array) -> Moments:
    """Of (n, channels), over the values that are not NaN."""
    counts = (~np.isnan(values)).sum(axis=0)
    known = np.maximum(counts, 1)
    mean = np.nansum(values, axis=0, dtype="f8") / known
    variance = np.nansum((values - mean.astype("f4")) ** 2, axis=0, dtype="f8") / known
    return Moments(
        count=len(values),
        mean=mean.astype("f4"),
        variance=variance.astype("f4"),
        counts=None if (counts == len(values)).all() else counts,
    )


def pool(moments: Sequence[Moments]) -> Moments:
    """The moments of the union of disjoint sets of samples. For each channel, with n values:

    mean = sum(n mean) / sum(n),  variance = sum(n (variance + (own mean - mean)^2)) / sum(n)
    """
    means = np.array([each.mean for each in moments], "f8")
    counts = np.ones_like(means) * [
        np.broadcast_to(each.count if each.counts is None else each.counts, each.mean.shape)
        for each in moments
    ]
    known = counts.sum(axis=0)
    mean = (counts * means).sum(axis=0) / np.maximum(known, 1)
    about = [each.variance + (each.mean - mean) ** 2 for each in moments]
    variance = ((counts * about).sum(axis=0) / np.maximum(known, 1)).clip(max=1e29)
    count = min(sum(each.count for each in moments), 2**48)
    return Moments(
        count=count,
        mean=mean.astype("f4"),
        variance=variance.astype("f4"),
        counts=None if (known >= count).all() else known.clip(max=count).astype("i8"),
    )


def standardise(values: Array, moments: Moments | None) -> Array:
    """Zero mean and unit variance along the last axis.

    A missing value becomes zero. So does one beyond the moments' limit, and a channel of which
    they know no value.
    """
    if moments is not None:
        values = (values - moments.mean) / deviation(moments)
        if moments.counts is not None:
            values = np.where(moments.counts > 0, values, 0)
        if moments.limit:
            values = np.where(np.abs(values) > moments.limit, 0, values)
    return np.nan_to_num(values.astype("f4"), copy=False)


def deviation(moments: Moments) -> Array:
    """To divide by: one for a channel that is constant."""
    found = np.sqrt(moments.variance)
    return np.where(found <= 1e-6 * np.abs(moments.mean) + 1e-15, 1, found)


def floored(variances: Array) -> Array:
    """Variances to divide by, even where a dimension is constant."""
    return variances + 0.01 * variances.mean() + 1e-9


def build(sites: Sequence[Moments]) -> Moments:
    """The frame's scales for one modality. Sites with every class are the ones to compare with."""
    whole = [site for site in sites if not site.partial]
    comparable = len(whole) >= 3 or 2 * len(whole) > len(sites)
    usual = _median(whole if len(whole) >= 3 else sites).but(partial=not comparable)
    sound = [site.but(counts=_counts(site) * ~odd(site, usual)) for site in sites]
    return pool(sound).but(limit=LIMIT, partial=usual.partial)


def odd(own: Moments, usual: Moments) -> Array:
    """The channels in which a site seems to use other units.

    Sites differ by nature too. One that lacks a class can be far smaller in the channel that marks
    it, and with no sites to compare that have every class, far larger, so then most channels
    must agree. A few large values widen the spread, but unlike a change of units they leave a
    clear mean where it was.
    """
    spread, usual_spread = (np.sqrt(each.variance, dtype="f8") for each in (own, usual))
    size, usual_size = np.hypot(own.mean, spread), np.hypot(usual.mean, usual_spread)
    up, down = (
        LENIENT if partial else 1 for partial in (usual.partial, usual.partial or own.partial)
    )
    larger = (spread > up * ODD * usual_spread) & (size > up * ODD * usual_size)
    larger &= (np.abs(usual.mean) < usual_spread) | (np.abs(own.mean) > 2 * np.abs(usual.mean))
    smaller = (down * ODD * spread < usual_spread) & (down * ODD * size < usual_size)
    smaller &= (spread > 0) & (_counts(own) >= 10)
    shifted = np.abs(own.mean - usual.mean.astype("f8")) > up * SHIFTED * usual_spread
    known = (_counts(own) > 0) & (_counts(usual) > 0) & (usual_spread > 0)
    known &= ~(is_share(own) & is_share(usual))  # a category has no units
    found = (larger | smaller | shifted) & known
    return found & (not usual.partial or 2 * found.sum() > known.sum())


def is_share(moments: Moments) -> Array:
    """Where the values are all 0 or 1. Only then is the variance mean (1 - mean)."""
    return np.isclose(moments.variance, moments.mean * (1 - moments.mean), rtol=1e-3, atol=0)


def at_site(
    common: Mapping[str, Moments], own: Mapping[str, Moments], unscaled: Collection[str]
) -> dict[str, Moments]:
    """The scales that one site uses: the frame's, but its own where it has other units.

    It also uses its own for a modality among `unscaled` of which the frame has none.
    """
    found = {name: own[name].but(limit=LIMIT) for name in own if name in unscaled}
    return found | {m: _adopted(each, own[m]) if m in own else each for m, each in common.items()}


def _adopted(common: Moments, own: Moments) -> Moments:
    """If most channels are in other units, all are taken to be."""
    apart = odd(own, common) if common.limit else np.zeros(1, bool)
    if not apart.any():
        return common
    apart |= (apart.mean() > 0.5) & (_counts(own) > 0)
    return common.but(
        mean=np.where(apart, own.mean, common.mean),
        variance=np.where(apart, own.variance, common.variance),
    )


def oddness(own: Moments, common: Moments, modality: str, channels: list[str]) -> str | None:
    """In words, what `odd` finds."""
    found = np.flatnonzero(odd(own, common) & bool(common.limit))
    if not len(found):
        return None
    first, more = found[0], f" and {len(found) - 5} more" * (len(found) > 5)
    names = ", ".join(f"'{channels[channel]}'" for channel in found[:5]) + more
    here, usual = (f"{m.mean[first]:.3g} ± {m.variance[first] ** 0.5:.3g}" for m in (own, common))
    return (
        f"'{modality}' seems to be in other units in {names}: {here} where other sites have"
        f" {usual}. The site scales that by its own mean and spread"
    )


def _median(sites: Sequence[Moments]) -> Moments:
    """For each channel, the moments of the site with the median size. Sites that vary come first.

    Of two in the middle, it is the one with more values, and of equals the smaller.
    """
    means, variances = np.array([s.mean for s in sites]), np.array([s.variance for s in sites])
    counts = np.array([_counts(site) for site in sites])
    usable = (counts > 0) & ((variances > 0) | ~(variances > 0).any(axis=0))
    order = np.where(usable, np.hypot(means, np.sqrt(variances)), np.inf).argsort(0, "stable")
    channels, number = np.arange(len(sites[0].mean)), np.maximum(usable.sum(axis=0), 1)
    low, high = order[(number - 1) // 2, channels], order[number // 2, channels]
    middle = np.where(counts[high, channels] > counts[low, channels], high, low), channels
    return Moments(
        count=2**48, mean=means[middle], variance=variances[middle], counts=counts[middle]
    )


def _counts(moments: Moments) -> Array:
    return np.full(len(moments.mean), moments.count) if moments.counts is None else moments.counts


# ---- The space ----


def width(shape: Shape) -> int:
    if shape.probed:
        widths = {"signal": 32, "table": min(2 * len(shape.channels) + 4, 64)}
        return widths.get(shape.kind, min(shape.width, 128))
    return TABLE_WIDTH if shape.kind == "table" else min(shape.width, WIDEST)


def coordinates(embeddings: Array, shape: Shape) -> Array:
    """(n, shape.size) from (n, shape.width). A table's embeddings are its standardised columns."""
    if not shape.frame_width:
        return embeddings
    if shape.kind == "table":
        return curved(embeddings, shape.frame_width)
    return _narrowed(embeddings, shape.frame_width)


def curved(columns: Array, width: int) -> Array:
    """The columns with their tails drawn in, and soft steps along one to three of them at a time.

    A linear model of these can bend. A category is one more column, of zeros and ones.
    """
    columns = np.arcsinh(columns)
    straight = _narrowed(columns, width // 2)
    weights, biases = steps(columns.shape[1], width - straight.shape[1])
    return np.c_[straight, np.tanh(columns @ weights + biases)].astype("f4")


def _narrowed(embeddings: Array, width: int) -> Array:
    given = embeddings.shape[1]
    return embeddings if given <= width else embeddings @ projection(given, width)


# Saved models depend on these two. RandomState is the only stream that is frozen across versions.


@lru_cache(maxsize=16)
def steps(columns: int, count: int) -> tuple[Array, Array]:
    random = np.random.RandomState(0)
    reads = random.rand(count, columns).argsort() < random.randint(1, 4, (count, 1))
    weights = random.randn(count, columns) * reads
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return weights.T.astype("f4"), (0.8 * random.randn(count)).astype("f4")


@lru_cache(maxsize=4)
def projection(given: int, width: int) -> Array:
    """Random orthonormal directions. Their signs are fixed, since QR leaves them to the library."""
    directions, triangle = np.linalg.qr(np.random.RandomState(0).randn(given, width))
    return (directions * np.sign(triangle.diagonal())).astype("f4")
