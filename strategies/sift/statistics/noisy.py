"""The statistics of a run under epsilon.

In each, a sample gives a vector of bounded length, made from that sample and earlier totals alone.
A unit, which is a group or a lone sample, gives the mean of its samples' vectors. So adding or
removing one moves the sum by at most that bound, whatever the unit holds.

    scales    a histogram of each channel's values, which gives the frame
    reach     a histogram of distances from the origin, which gives a radius
    means     each class's count, and its sum of embeddings clipped to that radius
    spread    a histogram of distances from those rough means, which gives a tighter radius
    scatter   the same sums about the rough means, and their products
    scores    test samples, and those that the shared model gets right

Shrinking the radius step by step is the idea of CoinPress (Biswas et al., arXiv:2006.06618).
"""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.maths import metrics
from fedsift.models.inputs import no_inputs
from fedsift.models.model import Origin
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.schema import frame
from fedsift.values import Schema
from strategies.sift import config
from strategies.sift.estimators.learner import model_from
from strategies.sift.statistics import additive, histograms, noisy_estimates
from strategies.sift.statistics.noisy_estimates import (
    radius,
    rough_means,
    sides_each,
    upper_triangle,
)
from strategies.statistic import Phase, SiteData, Statistic, Totals, bounded_field


def statistics(layout: Schema) -> list[Statistic]:
    has_channels = any(shape.channels for shape in layout.modalities.values())
    first = [Scales()] if has_channels else []
    return [*first, Reach(), Means(), Spread(), Scatter(), Scores()]


class _Noisy(Statistic):
    needs = "epsilon"

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "name"):
            cls.budget_weight = config.BUDGET_WEIGHTS[cls.name]


class Scales(_Noisy):
    name = "scales"

    def fields(self, totals: Totals) -> dict[Key, Field]:
        about = "for each column or channel, a histogram over orders of magnitude and categories"
        shapes = {name: shape for name, shape in totals.schema.modalities.items() if shape.channels}
        fields = {}
        for name, shape in shapes.items():
            channels = len(shape.channels)
            bins = channels, histograms.bins_of(shape)
            fields[name, "values"] = bounded_field(bins, channels, 1 / len(shapes), about)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        shapes = totals.schema.modalities
        return {
            (name, "values"): histograms.of_values(column, shapes[name], site.weights)
            for name, column in site.samples.columns.items()
            if name in shapes and shapes[name].channels
        }

    def learn(self, totals: Totals) -> None:
        shapes, scales = dict(totals.schema.modalities), dict(totals.schema.moments)
        for key, counts in totals[self.name].items():
            name = key[0]
            shape, moments = histograms.scales(shapes[name], counts, totals.noise(self.name, key))
            if moments:
                shapes[name], scales[name] = frame.framed(shape, revision=shape.revision), moments
        totals.schema = totals.schema.but(modalities=shapes, moments=scales)


class _OfEmbeddings(_Noisy):
    """A statistic of each sample's gap: its embedding, or that less its class's rough mean."""

    about_rough_means: ClassVar[bool] = False

    @abstractmethod
    def fields_of(self, schema: Schema, width: int, share: float) -> dict[str, Field]: ...

    @abstractmethod
    def arrays_of(
        self, totals: Totals, modality: str, gaps: Array, members: Any, weights: Array
    ) -> dict[str, Array]:
        """`members` is sparse, and says which sides each sample is on."""

    def fields(self, totals: Totals) -> dict[Key, Field]:
        schema, modalities = totals.schema, _scaled(totals.schema)
        fields: dict[Key, Field] = {}
        for name in modalities:
            by_key = self.fields_of(schema, schema.modalities[name].size, 1 / len(modalities))
            fields |= {(name, key): field for key, field in by_key.items()}
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        schema = totals.schema
        inputs = site.inputs(schema)
        targets = inputs.targets
        arrays: Arrays = {}
        for name in sorted(site.samples.columns.keys() & _scaled(schema)):
            embeddings = inputs.embeddings(name)
            present = np.flatnonzero(inputs.present(name))
            for batch in chunks.batches(len(present), schema.sides + embeddings.shape[1]):
                rows = present[batch]
                members = sparse.csr_array(schema.labelling.sides(targets[rows]))
                gaps = np.nan_to_num(embeddings[rows]).astype("f8")
                if self.about_rough_means:
                    gaps -= members @ rough_means(totals, name) / sides_each(schema)
                parts = self.arrays_of(totals, name, gaps, members, site.weights[rows])
                for key, part in parts.items():
                    arrays[name, key] = arrays.get((name, key), 0) + part
        return arrays


class Reach(_OfEmbeddings):
    name = "reach"

    def fields_of(self, schema: Schema, width: int, share: float) -> dict[str, Field]:
        about = "a histogram of the embeddings' distances from a centre"
        return {"distances": bounded_field((len(histograms.DISTANCES),), 1, share, about)}

    def arrays_of(
        self, totals: Totals, modality: str, gaps: Array, members: Any, weights: Array
    ) -> dict[str, Array]:
        return {"distances": histograms.of_distances(np.linalg.norm(gaps, axis=1), weights)}


class Spread(Reach):
    name = "spread"
    about_rough_means = True


class Means(_OfEmbeddings):
    name = "means"
    shares = config.MEANS_SHARES
    radius_from = "reach"

    def fields_of(self, schema: Schema, width: int, share: float) -> dict[str, Field]:
        sides, bound = schema.sides, sides_each(schema)
        about = "each class's sum of clipped embeddings"
        return {
            "counts": bounded_field((sides,), bound, share * self.shares["counts"], "class counts"),
            "sums": bounded_field((sides, width), bound, share * self.shares["sums"], about),
        }

    def arrays_of(
        self, totals: Totals, modality: str, gaps: Array, members: Any, weights: Array
    ) -> dict[str, Array]:
        clipped = self._clipped(totals, modality, gaps)
        return {"counts": members.T @ weights, "sums": members.T @ (clipped * weights[:, None])}

    def _clipped(self, totals: Totals, modality: str, gaps: Array) -> Array:
        """The gaps in radii, and no longer than one."""
        lengths = np.linalg.norm(gaps, axis=1)
        return gaps / np.maximum(lengths, radius(totals, self.radius_from, modality))[:, None]


class Scatter(Means):
    name = "scatter"
    shares = config.SCATTER_SHARES
    radius_from = "spread"
    about_rough_means = True

    def fields_of(self, schema: Schema, width: int, share: float) -> dict[str, Field]:
        entries = (width * (width + 1) // 2,)
        about = "how the dimensions vary together"
        products = bounded_field(entries, 1, share * self.shares["products"], about)
        return super().fields_of(schema, width, share) | {"products": products}

    def arrays_of(
        self, totals: Totals, modality: str, gaps: Array, members: Any, weights: Array
    ) -> dict[str, Array]:
        clipped = self._clipped(totals, modality, gaps)
        upper, factors = upper_triangle(clipped.shape[1])
        products = ((clipped.T * weights) @ clipped)[upper] * factors
        return super().arrays_of(totals, modality, gaps, members, weights) | {"products": products}


class Scores(_Noisy):
    """The shared model's. A site's own knows its training samples exactly, so cannot be scored."""

    name = "scores"
    phase = Phase.AFTER_CLOSE
    rows = "test"
    KEY = "", "counts"

    def fields(self, totals: Totals) -> dict[Key, Field]:
        return {
            self.KEY: bounded_field(
                (2,), 1, 1, "test samples that are answered rightly and wrongly"
            )
        }

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        pooled = {
            name: [sums] for name, sums in noisy_estimates.pooled(totals, totals.arrays).items()
        }
        if not (len(site.samples) and pooled):
            return {}
        inputs = site.inputs(totals.schema)
        nothing = no_inputs(totals.schema, inputs.reading, sorted(pooled), {})
        models = {name: fit.model for name, fit in additive.fitted(totals).items()}
        model = model_from(Origin(terms=totals.terms, pooled=pooled, additive=models), nothing)
        probabilities = model.outputs(inputs, np.arange(len(site.samples)))
        right = metrics.hits(inputs.targets, model.fusion.decide(probabilities))
        return {self.KEY: np.array([right, ~right]) @ site.weights}

    def report(self, totals: Totals) -> dict[str, Any]:
        """The accuracy, if the noise leaves it within ten points."""
        right, wrong = totals[self.name][self.KEY].clip(0)
        is_clear = right + wrong > 10 * totals.noise(self.name, self.KEY)
        return {"accuracy": float(right / (right + wrong)) if is_clear else None}


def _scaled(schema: Schema) -> list[str]:
    """The modalities that have the scales that they need. Noise may have hidden the others'."""
    shapes = schema.modalities
    return [name for name in shapes if name in schema.moments or not shapes[name].channels]
