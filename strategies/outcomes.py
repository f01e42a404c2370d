"""The first statistics of regression and survival: the scales of the outcome and of embeddings.

A mask hides a number only within a fixed range. So sites first sum the outcome's order of
magnitude, and then its moments in steps of that size.
"""

from typing import Any, NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.schema import frame
from fedsift.values import Moments
from strategies.maths.links import ClassLink, CoxLink, Link, NumberLink
from strategies.statistic import SiteData, Statistic, Totals

_FINE = 2.0**-28


class Scale(NamedTuple):
    samples: int
    mean: float
    deviation: float
    events: int

    @classmethod
    def of(cls, sums: Array) -> "Scale":
        count, total, squares, events = sums.tolist()
        mean = total / max(count, 1)
        variance = max(squares - total * mean, 0) / max(count - 1, 1)
        return cls(round(count), mean, variance**0.5, round(events))


class Magnitude(Statistic):
    name = "magnitude"
    about = "the label's order of magnitude"

    def fields(self, totals: Totals) -> dict[Key, Field]:
        return {("", "octaves"): Field((2,), 32, 1.0)}

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        outcomes = site.samples.truth[:, 0]
        if not outcomes.any():
            return {}
        return {("", "octaves"): np.array([np.log2(np.mean(outcomes**2)) / 2, 1])}


class Outcomes(Statistic):
    name = "outcomes"
    about = "the mean and the variance of the label, and of each embedded dimension"
    by_site = True

    def fields(self, totals: Totals) -> dict[Key, Field]:
        octaves, sites = totals[Magnitude.name]["", "octaves"]
        size = 2.0 ** np.clip(np.rint(octaves / max(sites, 1)), -60, 60)
        steps = np.array([1, _FINE * size, _FINE * size**2, 1])
        fields = {("", "moments"): Field((4,), 64, steps)}
        for name, shape in totals.schema.modalities.items():
            if shape.kind != "table" or shape.wide_width:
                fields[name, "count"] = Field((1,), 32, 1.0)
                fields[name, "powers"] = Field((2, shape.size), 56, 2.0**-20)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        outcomes, events = site.samples.truth.T
        sums = [len(outcomes), outcomes.sum(), outcomes @ outcomes, events.sum()]
        arrays = {("", "moments"): np.array(sums)}
        inputs = site.inputs(totals.schema)
        for name, key in self.fields(totals):
            if key == "count" and name in site.samples.columns:
                embeddings = inputs.embeddings(name)[inputs.present(name)].astype("f8")
                arrays[name, "count"] = np.array([len(embeddings)])
                arrays[name, "powers"] = np.array([embeddings, embeddings**2]).sum(axis=1)
        return arrays

    def report(self, totals: Totals) -> dict[str, Any]:
        parts = totals.by_site(self.name)
        by_site = {site: Scale.of(part["", "moments"])._asdict() for site, part in parts.items()}
        return {"outcome": scale_of(totals)._asdict() | {"sites": by_site}}


def scale_of(totals: Totals) -> Scale:
    """Of the number to predict, or of the times followed."""
    return Scale.of(totals[Outcomes.name]["", "moments"])


def odd_sites(totals: Totals) -> list[str]:
    """Those whose outcome seems to be in other units, where each site's part is known."""
    scales = {
        site: Scale.of(part["", "moments"]) for site, part in totals.by_site(Outcomes.name).items()
    }
    moments = {
        site: Moments(count=count, mean=np.array([mean]), variance=np.array([deviation**2]))
        for site, (count, mean, deviation, _) in scales.items()
        if 0 < count < 2**48 and abs(mean) + deviation < 1e14
    }
    return frame.odd_ones(moments)


def embedding_scales(totals: Totals) -> dict[str, Moments]:
    """Of each modality that is modelled by its embeddings, if some site has added to them."""
    scales, total = {}, totals.arrays.get(Outcomes.name, {})
    for (name, key), count in total.items():
        if key == "count" and count[0] >= 1:
            mean, squares = total[name, "powers"] / count[0]
            variance = (squares - mean**2).clip(0, 1e29).astype("f4")
            scales[name] = Moments(count=int(count[0]), mean=mean.astype("f4"), variance=variance)
    return scales


def link_of(totals: Totals) -> Link:
    match totals.terms.reading.task:
        case "regression":
            scale = scale_of(totals)
            return NumberLink(scale.mean, scale.deviation or 1.0)
        case "survival":
            return CoxLink()
    return ClassLink(totals.schema.labelling, len(totals.schema.classes))
