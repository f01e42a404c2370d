"""The statistics of a secure sum without noise. They add up to a plain run's sums, in one group.

Each finds the range of the next, so that it needs few bits: the scales, then the variances, then
the whole scatter.
"""

from abc import abstractmethod

import numpy as np

from fedsift.common.records import Array
from fedsift.models.wide_discriminant import WideSums
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.schema import frame
from fedsift.values import Pooled, Schema, WideSummary
from strategies.sift import config
from strategies.sift.estimators import pooling, wide
from strategies.sift.estimators.sums import SummedSites, Sums
from strategies.sift.statistics.exact_results import Scores, Trials
from strategies.sift.statistics.exact_scales import FINE, Scales, Sizes, vote_bits
from strategies.statistic import Phase, SiteData, Statistic, Totals


def scales(layout: Schema) -> list[Statistic]:
    has_channels = any(shape.channels for shape in layout.modalities.values())
    return [Sizes(), Scales()] if has_channels else [Scales()]


def sums(layout: Schema) -> list[Statistic]:
    return [*scales(layout), Means(), Scatter(), Between()]


def statistics(layout: Schema) -> list[Statistic]:
    has_wide = any(wide.width_of(layout, name) for name in layout.modalities)
    last = [Wide()] if has_wide else []
    return [*sums(layout), *last, Trials(), Scores()]


class _OfSums(Statistic):
    """A statistic that takes some numbers from each modality's sums."""

    needs = "secure-sum"

    @abstractmethod
    def fields_of(self, totals: Totals, modality: str, width: int) -> dict[str, Field]: ...

    @abstractmethod
    def arrays_of(self, totals: Totals, modality: str, sums: Sums) -> dict[str, Array]: ...

    def fields(self, totals: Totals) -> dict[Key, Field]:
        return {
            (name, key): field
            for name, shape in totals.schema.modalities.items()
            for key, field in self.fields_of(totals, name, shape.size).items()
        }

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        inputs = site.inputs(totals.schema)
        arrays: Arrays = {}
        for name in inputs.samples.columns:
            rows = inputs.present(name)
            sums = Sums.of(
                inputs.embeddings(name)[rows], inputs.targets[rows], totals.schema.labelling
            )
            parts = self.arrays_of(totals, name, sums)
            if sum(part.size for part in parts.values()) > site.rooms[name].left / 2:
                parts.pop("products", None)  # a small federation does without correlations
            arrays |= {(name, key): array for key, array in parts.items()}
        return arrays


class Means(_OfSums):
    name = "means"

    def fields_of(self, totals: Totals, modality: str, width: int) -> dict[str, Field]:
        sides, bits = totals.schema.sides, 26 + vote_bits(totals)
        return {
            "counts": Field((4, sides), 56, FINE, about="class counts, and weights that follow"),
            "means": Field(
                (sides, width),
                bits,
                2.0**-14,
                about="each class's mean embedding, times its weight",
            ),
            "variances": Field(
                (2, width), 64, FINE, about="each dimension's spread, within and between classes"
            ),
        }

    def arrays_of(self, totals: Totals, modality: str, sums: Sums) -> dict[str, Array]:
        summed = SummedSites.of(sums)
        return {
            "counts": np.array([summed.counts, summed.trust, summed.trust_squared, summed.noise]),
            "means": summed.means,
            "variances": np.array([summed.scatter.diagonal(), summed.products.diagonal()]),
        }


class Scatter(_OfSums):
    name = "scatter"

    def fields_of(self, totals: Totals, modality: str, width: int) -> dict[str, Field]:
        bits = max(11, int(9.5 + np.log2(totals.sites) / 2))  # more sites round more often
        deviations = _deviations(totals, modality)
        largest = np.outer(deviations, deviations)[np.triu_indices(width, 1)]
        return {
            "diagonal": Field((width + 1,), 64, FINE, about="each dimension's spread in a class"),
            "products": Field(
                largest.shape, bits, largest * 2.2 / 2**bits, about="how dimensions vary together"
            ),
        }

    def arrays_of(self, totals: Totals, modality: str, sums: Sums) -> dict[str, Array]:
        return {
            "diagonal": np.r_[sums.scatter.diagonal(), sums.degrees_of_freedom],
            "products": sums.scatter[np.triu_indices(len(sums.scatter), 1)],
        }


class Between(_OfSums):
    """How sites' class means vary about the federation's, along the scatter's directions."""

    name = "between"

    def fields_of(self, totals: Totals, modality: str, width: int) -> dict[str, Field]:
        squares = totals["means"][modality, "variances"][1]
        of_centres = totals["means"][modality, "counts"][1] @ _centres(totals.arrays, modality) ** 2
        variances = _deviations(totals, modality) ** 2
        trace = float(((squares - of_centres).clip(0) / variances).sum())  # it bounds every entry
        step = (4 * trace + 1e-6 * (squares / variances).sum()) / 2**24 + 1e-30
        leading = min(config.LEADING, width)
        entries = leading * (leading + 1) // 2 + width - leading
        return {
            "trust": Field((1,), 48, 2.0**-16, about="the sum of its classes' weights"),
            "products": Field((entries,), 24, step, about="how its means differ from the others'"),
        }

    def arrays_of(self, totals: Totals, modality: str, sums: Sums) -> dict[str, Array]:
        trust = SummedSites.of(sums).trust
        gaps = (sums.means - _centres(totals.arrays, modality)) / _deviations(totals, modality)
        gaps = gaps @ _directions(totals, modality)
        products = (gaps.T * trust) @ gaps
        leading = min(config.LEADING, len(products))
        kept = np.r_[products[np.triu_indices(leading)], products.diagonal()[leading:]]
        return {"trust": trust.sum(keepdims=True), "products": kept}


class Wide(Statistic):
    """Class sums of the wide features. Their scatter's directions do not add up, and stay."""

    name = "wide"
    needs = "secure-sum"
    phase = Phase.REFINING

    def fields(self, totals: Totals) -> dict[Key, Field]:
        schema, fields = totals.schema, {}
        for name in schema.modalities:
            if width := wide.width_of(schema, name):
                samples = totals["means"][name, "counts"][0].sum() + 1
                classes, step = len(schema.classes), samples * 2.0**-16
                fields[name, "counts"] = Field((classes,), 32, 1.0, about="class counts")
                about = "each class's sum of wide features"
                fields[name, "sums"] = Field((classes, width), 24, step, about=about)
                about = "their squares about its class means"
                fields[name, "squares"] = Field((width,), 40, step * 2.0**-10, about=about)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        inputs, arrays = site.inputs(totals.schema), {}
        for name in site.samples.columns:
            if wide.width_of(totals.schema, name):
                rows = inputs.present(name)
                sums = WideSums.of(inputs.wide(name)[rows], inputs.targets[rows], 0)
                arrays[name, "counts"], arrays[name, "squares"] = sums.counts, sums.squares
                arrays[name, "sums"] = sums.counts[:, None] * sums.means
        return arrays


def pooled(totals: Totals, arrays: dict[str, Arrays]) -> dict[str, Pooled]:
    """What `arrays`, the totals with or without one site, say of each modality."""
    result = {}
    for name in totals.schema.modalities:
        has_samples = arrays["means"][name, "counts"][0].sum() > 0.5
        if not has_samples:
            continue
        whole = summed_sites(totals, totals.arrays, name)
        if prior := pooling.pooled(summed_sites(totals, arrays, name), with_site=whole):
            result[name] = prior.but(wide=_wide_summary(arrays.get("wide", {}), name))
    return result


def _wide_summary(total: Arrays, modality: str) -> WideSummary | None:
    counts = total.get((modality, "counts"), np.zeros(1)).clip(0)
    if not counts.any():
        return None
    means = total[modality, "sums"] / np.maximum(counts, 1)[:, None]
    squares = total[modality, "squares"].clip(0)
    return wide.summary(WideSums(counts, means, squares, np.zeros((0, len(squares)))), rank=0)


def summed_sites(totals: Totals, arrays: dict[str, Arrays], modality: str) -> SummedSites:
    counts, trust, trust_squared, noise = arrays["means"][modality, "counts"].clip(0)
    directions = _directions(totals, modality) * _deviations(totals, modality)[:, None]
    leading = min(config.LEADING, len(directions))
    upper = np.triu_indices(leading)
    kept = arrays["between"][modality, "products"]
    between = np.diag(np.r_[np.zeros(leading), kept[len(upper[0]) :]])
    between[upper] = between[upper[::-1]] = kept[: len(upper[0])]
    # Sites that dropped out before the last statistic are made up for in proportion.
    between *= trust.sum() / max(arrays["between"][modality, "trust"].sum(), 1e-3)

    centres = _centres(arrays, modality)
    shifts = centres - _centres(totals.arrays, modality)
    of_centres = (centres.T * trust) @ centres - (shifts.T * trust) @ shifts
    return SummedSites(
        counts=np.rint(counts),
        scatter=_scatter(arrays, modality),
        degrees_of_freedom=float(arrays["scatter"][modality, "diagonal"][-1].clip(0)),
        trust=trust,
        trust_squared=trust_squared,
        means=arrays["means"][modality, "means"],
        products=directions @ between @ directions.T + of_centres,
        noise=noise,
    )


def _deviations(totals: Totals, modality: str) -> Array:
    """The roots of the scatter's diagonal. No entry of it is larger than the product of two."""
    return np.sqrt(frame.floored(totals["means"][modality, "variances"][0].clip(0)))


def _centres(arrays: dict[str, Arrays], modality: str) -> Array:
    """Each class's mean over the sites."""
    counts, trust = arrays["means"][modality, "counts"][:2]
    return arrays["means"][modality, "means"] * ((counts > 0.5) / np.maximum(trust, 1e-3))[:, None]


def _scatter(arrays: dict[str, Arrays], modality: str) -> Array:
    scatter = np.diag(arrays["scatter"][modality, "diagonal"][:-1].clip(0))
    upper = np.triu_indices(len(scatter), 1)
    scatter[upper] = scatter[upper[::-1]] = arrays["scatter"][modality, "products"]
    return scatter


def _directions(totals: Totals, modality: str) -> Array:
    """The scatter's directions, the largest first, with signs that every machine agrees on."""
    deviations = _deviations(totals, modality)
    scaled = _scatter(totals.arrays, modality) / deviations / deviations[:, None]
    directions = np.linalg.eigh(scaled).eigenvectors[:, ::-1]
    reference = np.sin(np.arange(1, len(deviations) + 1) ** 2)
    return directions * np.where(reference @ directions < 0, -1, 1)
