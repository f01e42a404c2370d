"""The frame's scales, in which every site works so that their sums can be added.

No one site can bend them. Each channel's mean and variance are pooled over the sites near the
median site. A site that lies far off is taken to use other units, and scales that channel itself.
"""

from collections.abc import Collection, Mapping, Sequence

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
"""A factor on both, where sites may differ that much because they hold different classes."""
FEWEST_VALUES = 10
"""Fewer values than this may all be small by chance."""

TABLE_WIDTH = 256
WIDEST = 512
"""A wider table, or any other wider embedding, is projected to this."""
WIDE_WIDTHS = (2048, 1024, 512)
WIDE_TOGETHER = 4096
"""Each signal gets the most wide features that keep all of a sample's within this."""


def framed(shape: Shape, modalities: int = 1, revision: int = 1) -> Shape:
    """The shape of one of so many modalities, once it is mapped into the frame's space."""
    if shape.probed:
        widths = {"signal": 32, "table": min(shape.width if revision else 2 * shape.width + 4, 64)}
        width = widths.get(shape.kind, min(shape.width, 128))
        return shape.but(revision=revision, frame_width=width)

    wide_width = 0
    if shape.kind == "signal":
        fitting = (width for width in WIDE_WIDTHS if width * modalities <= WIDE_TOGETHER)
        wide_width = next(fitting, WIDE_WIDTHS[-1])
    elif shape.kind == "table" and shape.width > TABLE_WIDTH:
        wide_width = shape.width
    widest = TABLE_WIDTH if shape.kind == "table" else WIDEST
    return shape.but(revision=1, frame_width=min(shape.width, widest), wide_width=wide_width)


def moments(values: Array) -> Moments:
    """The moments of (n, channels), over the values that are not NaN."""
    counts = (~np.isnan(values)).sum(axis=0)
    divisor = np.maximum(counts, 1)
    mean = np.nansum(values, axis=0, dtype="f8") / divisor
    variance = np.nansum((values - mean.astype("f4")) ** 2, axis=0, dtype="f8") / divisor
    return Moments(
        count=len(values),
        mean=mean.astype("f4"),
        variance=variance.astype("f4"),
        counts=None if (counts == len(values)).all() else counts,
    )


def pool(parts: Sequence[Moments]) -> Moments:
    """The moments of the union of disjoint sets of samples. For each channel, with n values:

    mean = sum(n mean) / sum(n),  variance = sum(n (variance + (part's mean - mean)^2)) / sum(n)
    """
    means = np.array([part.mean for part in parts], "f8")
    counts = np.array([part.channel_counts for part in parts], "f8")
    total_counts = counts.sum(axis=0)
    divisor = np.maximum(total_counts, 1)
    mean = (counts * means).sum(axis=0) / divisor
    spreads = [part.variance + (part.mean - mean) ** 2 for part in parts]
    variance = ((counts * spreads).sum(axis=0) / divisor).clip(max=1e29)
    count = min(sum(part.count for part in parts), 2**48)
    return Moments(
        count=count,
        mean=mean.astype("f4"),
        variance=variance.astype("f4"),
        counts=None if (total_counts >= count).all() else total_counts.clip(max=count).astype("i8"),
    )


def standardise(values: Array, scale: Moments | None) -> Array:
    """Bring the last axis to zero mean and unit variance. What is missing becomes zero."""
    return np.nan_to_num(with_gaps(values, scale), copy=False)


def with_gaps(values: Array, scale: Moments | None) -> Array:
    """The same, with NaN for what is missing.

    That includes a value beyond the scale's limit, and a channel of which it knows no value.
    """
    if scale is not None:
        values = (values - scale.mean) / deviation(scale)
        if scale.counts is not None:
            values = np.where(scale.counts > 0, values, np.nan)
        if scale.limit:
            values = np.where(np.abs(values) > scale.limit, np.nan, values)
    return values.astype("f4")


def deviation(scale: Moments) -> Array:
    """Each channel's standard deviation, to divide by: one for a channel that is constant."""
    deviations = np.sqrt(scale.variance)
    return np.where(deviations <= 1e-6 * np.abs(scale.mean) + 1e-15, 1, deviations)


def floored(variances: Array) -> Array:
    """Variances that can be divided by, even where a dimension is constant."""
    return variances + 0.01 * variances.mean() + 1e-9


def build(sites: Sequence[Moments]) -> Moments:
    """The frame's scales for one modality. Sites with every class are the ones to compare with."""
    complete = [site for site in sites if not site.partial]
    usual = _median(complete if len(complete) >= 3 else sites)
    usual = usual.but(partial=not are_comparable(len(complete), len(sites)))
    sound = [site.but(counts=site.channel_counts * ~odd(site, usual)) for site in sites]
    return pool(sound).but(limit=LIMIT, partial=usual.partial)


def are_comparable(complete: float, sites: float) -> bool:
    """Whether enough of the sites have every class for their median to be a yardstick."""
    return complete >= 3 or 2 * complete > sites


def odd(site: Moments, usual: Moments) -> Array:
    """Which channels a site seems to have in other units.

    Sites differ by nature too. One that lacks a class can be far smaller in the channel that marks
    it, and with no sites to compare that have every class, far larger, so then most channels
    must agree. A few large values widen the spread, but unlike a change of units they leave a
    clear mean where it was.
    """
    spread = np.sqrt(site.variance, dtype="f8")
    usual_spread = np.sqrt(usual.variance, dtype="f8")
    size = np.hypot(site.mean, spread)
    usual_size = np.hypot(usual.mean, usual_spread)
    upwards = LENIENT if usual.partial else 1
    downwards = LENIENT if usual.partial or site.partial else 1

    larger = (spread > upwards * ODD * usual_spread) & (size > upwards * ODD * usual_size)
    larger &= (np.abs(usual.mean) < usual_spread) | (np.abs(site.mean) > 2 * np.abs(usual.mean))
    smaller = (downwards * ODD * spread < usual_spread) & (downwards * ODD * size < usual_size)
    smaller &= (spread > 0) & (site.channel_counts >= FEWEST_VALUES)
    shifted = np.abs(site.mean - usual.mean.astype("f8")) > upwards * SHIFTED * usual_spread

    compared = (site.channel_counts > 0) & (usual.channel_counts > 0) & (usual_spread > 0)
    compared &= ~(is_share(site) & is_share(usual))  # a category has no units
    channels = (larger | smaller | shifted) & compared
    if usual.partial and 2 * channels.sum() <= compared.sum():
        return np.zeros_like(channels)
    return channels


def odd_ones(sites: Mapping[str, Moments]) -> list[str]:
    """The sites that seem to have some channel in other units than the median site."""
    usual = _median([*sites.values()]) if sites else None
    return [name for name, site in sites.items() if usual and odd(site, usual).any()]


def is_share(scale: Moments) -> Array:
    """Which channels hold only 0 and 1. Only then is the variance mean (1 - mean)."""
    return np.isclose(scale.variance, scale.mean * (1 - scale.mean), rtol=1e-3, atol=0)


def is_binary(scale: Moments) -> Array:
    """Which channels hold only two neighbouring whole numbers. None vary less about their mean."""
    return is_share(scale.but(mean=scale.mean % 1))


def at_site(
    common: Mapping[str, Moments],
    local: Mapping[str, Moments],
    unscaled: Collection[str],
    magnifies: bool = True,
) -> dict[str, Moments]:
    """The scales that one site uses: the frame's, but its `local` ones where it has other units.

    It also uses those for a modality among `unscaled` of which the frame has none. Unless it
    `magnifies`, a channel that varies little here keeps the frame's variance: a machine that runs
    steadily at another level would otherwise seem noisy to the fleet.
    """
    scales = {name: local[name].but(limit=LIMIT) for name in local if name in unscaled}
    for name, scale in common.items():
        scales[name] = _adopted(scale, local[name], magnifies) if name in local else scale
    return scales


def _adopted(common: Moments, local: Moments, magnifies: bool) -> Moments:
    """The common scales, with the site's own for its odd channels; if most are odd, for all."""
    if not common.limit:
        return common
    channels = odd(local, common)
    if not channels.any():
        return common
    if channels.mean() > 0.5:
        channels |= local.channel_counts > 0
    variance = local.variance if magnifies else np.maximum(local.variance, common.variance)
    return common.but(
        mean=np.where(channels, local.mean, common.mean),
        variance=np.where(channels, variance, common.variance),
    )


def oddness(local: Moments, common: Moments, modality: str, channels: list[str]) -> str | None:
    """What `odd` finds, in words."""
    positions = np.flatnonzero(odd(local, common))
    if not common.limit or not len(positions):
        return None
    names = ", ".join(f"'{channels[position]}'" for position in positions[:5])
    if len(positions) > 5:
        names += f" and {len(positions) - 5} more"

    def first_of(scale: Moments) -> str:
        return f"{scale.mean[positions[0]]:.3g} ± {scale.variance[positions[0]] ** 0.5:.3g}"

    return (
        f"'{modality}' seems to be in other units in {names}: {first_of(local)} where other sites"
        f" have {first_of(common)}. The site scales that by its own mean and spread"
    )


def _median(sites: Sequence[Moments]) -> Moments:
    """For each channel, the moments of the site with the median size. Sites that vary come first.

    Of two in the middle, it is the one with more values, and of equals the smaller.
    """
    means = np.array([site.mean for site in sites])
    variances = np.array([site.variance for site in sites])
    counts = np.array([site.channel_counts for site in sites])
    usable = (counts > 0) & ((variances > 0) | ~(variances > 0).any(axis=0))
    order = np.where(usable, np.hypot(means, np.sqrt(variances)), np.inf).argsort(0, "stable")

    channels = np.arange(means.shape[1])
    candidates = np.maximum(usable.sum(axis=0), 1)
    low = order[(candidates - 1) // 2, channels]
    high = order[candidates // 2, channels]
    middle = np.where(counts[high, channels] > counts[low, channels], high, low), channels
    return Moments(
        count=2**48, mean=means[middle], variance=variances[middle], counts=counts[middle]
    )
