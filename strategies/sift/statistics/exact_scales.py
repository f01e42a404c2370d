"""The statistics that find the frame's scales under a secure sum.

A mask hides a number only within a fixed range, and costs bits by the size of that range. So sites
first vote on each channel's size, and then sum its moments in steps of that size.
"""

import math

import numpy as np

from fedsift.common.records import Array
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.schema import frame, tables
from fedsift.values import Moments
from strategies.sift import config
from strategies.site import summaries
from strategies.statistic import SiteData, Statistic, Totals

FINE = 2.0**-20
_FAR_OCTAVES = math.ceil(math.log2(frame.ODD))
_LENIENT_OCTAVES = math.ceil(math.log2(frame.ODD * frame.LENIENT))
"""How far from the median site's size a channel is odd, and how far where sites lack classes."""


class Sizes(Statistic):
    """For each channel, each site's vote for its order of magnitude."""

    name = "sizes"
    needs = "secure-sum"

    def fields(self, totals: Totals) -> dict[Key, Field]:
        bits = vote_bits(totals)
        fields = {("", "whole"): Field((2,), bits, 1.0, about="1 if it has every class, and 1")}
        for name, shape in totals.schema.modalities.items():
            if shape.channels:
                about = "for each channel, a 1 at its order of magnitude"
                shape_of_votes = len(shape.channels), len(config.OCTAVES)
                fields[name, "votes"] = Field(shape_of_votes, bits, 1.0, about=about)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        arrays = {("", "whole"): np.array([_has_every_class(site, totals), 1])}
        for name, moments in _channel_moments(site, totals).items():
            nearest = np.rint(_octaves(moments))[:, None] == config.OCTAVES
            arrays[name, "votes"] = nearest & (_sizes(moments) > 0)[:, None]
        return arrays


class Scales(Statistic):
    """The moments of channels and of wide embeddings. A site's odd channels stay out of them."""

    name = "scales"
    needs = "secure-sum"

    def fields(self, totals: Totals) -> dict[Key, Field]:
        about = "for each channel: the number of values, their sum, and their sum of squares"
        fields = {}
        for name, shape in totals.schema.modalities.items():
            if shape.channels or shape.width > frame.WIDEST:
                sizes = _usual_sizes(totals, name) if shape.channels else np.ones(shape.width)
                steps = np.array([sizes**0, sizes, sizes**2]) * FINE
                fields[name, "powers"] = Field(steps.shape, 64, steps, about=about)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        wide = summaries.wide_moments(site.samples, site.inputs(totals.schema).reading)
        arrays = {(name, "powers"): _powers(moments) for name, moments in wide.items()}
        for name, moments in _channel_moments(site, totals).items():
            upwards = _LENIENT_OCTAVES if _is_partial(totals) else _FAR_OCTAVES
            downwards = upwards if _has_every_class(site, totals) else _LENIENT_OCTAVES
            above = _octaves(moments) - np.log2(_usual_sizes(totals, name))
            is_telling = (moments.variance > 0) & (moments.count >= frame.FEWEST_VALUES)
            odd = (above > upwards) | ((above < -downwards) & is_telling)
            arrays[name, "powers"] = _powers(moments) * (~odd | frame.is_share(moments))
        return arrays

    def learn(self, totals: Totals) -> None:
        scales, wide = {}, {}
        for (name, _), (counts, sums, squares) in totals[self.name].items():
            counts = np.rint(counts).clip(0)
            if not counts.any():
                continue
            mean = sums / np.maximum(counts, 1)
            moments = Moments(
                count=int(counts.max()),
                mean=mean.astype("f4"),
                variance=(squares / np.maximum(counts, 1) - mean**2).clip(0, 1e29).astype("f4"),
                counts=None if counts.min() == counts.max() else counts.astype("i8"),
            )
            if totals.schema.modalities[name].channels:
                scales[name] = moments.but(limit=frame.LIMIT, partial=_is_partial(totals))
            else:
                wide[name] = moments
        totals.schema = totals.schema.but(moments=scales, wide=wide)


def vote_bits(totals: Totals) -> int:
    return totals.sites.bit_length() + 1


def _has_every_class(site: SiteData, totals: Totals) -> bool:
    return site.classes == len(totals.schema.classes)


def _is_partial(totals: Totals) -> bool:
    return not frame.are_comparable(*totals["sizes"]["", "whole"])


def _channel_moments(site: SiteData, totals: Totals) -> dict[str, Moments]:
    """The site's moments, over the federation's channels."""
    moments = summaries.channel_moments(site.samples)
    for name in moments:
        shape, channels = totals.schema.modalities[name], site.samples.columns[name].channels
        if shape.flexible:
            moments[name] = tables.aligned_moments(moments[name], channels, shape.channels)
    return moments


def _sizes(moments: Moments) -> Array:
    """Each channel's root mean square."""
    return np.hypot(moments.mean, np.sqrt(moments.variance), dtype="f8")


def _octaves(moments: Moments) -> Array:
    return np.log2(_sizes(moments).clip(2.0 ** config.OCTAVES[0], 2.0 ** config.OCTAVES[-1]))


def _usual_sizes(totals: Totals, modality: str) -> Array:
    """For each channel, the median site's size, to the nearest power of two."""
    votes = totals["sizes"][modality, "votes"].cumsum(axis=1)
    middle = (2 * votes >= votes[:, -1:]).argmax(axis=1)
    return np.where(votes[:, -1] > 0, 2.0 ** config.OCTAVES[middle], 1)


def _powers(moments: Moments) -> Array:
    mean = moments.mean.astype("f8")
    return np.array([np.ones_like(mean), mean, moments.variance + mean**2]) * moments.channel_counts
