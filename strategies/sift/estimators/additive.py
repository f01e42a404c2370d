"""The additive model: its design, what a site works out for it, and the fitted model.

A table's is made of its cells. For regression and survival, any other modality has one too, with a
straight term for each dimension of its embedding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedsift.common.records import Array
from fedsift.data.numbering import numbered
from fedsift.models.additive import AdditiveTerms
from fedsift.models.experts import Chain
from fedsift.models.inputs import Inputs
from fedsift.models.layers import Affine, Layer, Pointwise, Standardise
from fedsift.models.model import Additive
from fedsift.privacy import small_cells
from fedsift.privacy.small_cells import VALUES_PER_NUMBER
from fedsift.schema import frame, tables
from fedsift.values import Moments, Schema, Terms
from strategies.maths.links import ClassLink, CoxLink, Derivatives, Link, LogLink, NumberLink
from strategies.sift import config
from strategies.sift.estimators.descent import Descent, Evaluation


def most_gradients(terms: Terms) -> int:
    return config.FEW_GRADIENTS if terms.noised or terms.standing else config.PLANS[0].gradients


def numbers_for_model(link: Link, total: float, left: float) -> float:
    """Of those that may leave of a table in all, and that are still left."""
    if isinstance(link, ClassLink):
        return min(config.ADDITIVE_SHARE * total, left)
    return left - (config.KEPT_FOR_HAZARD if isinstance(link, CoxLink) else config.KEPT_FOR_ERRORS)


@dataclass(frozen=True)
class Design:
    """The model's terms: an intercept, the straight terms and gaps, and then the hinges."""

    terms: AdditiveTerms
    channels: list[str]
    link: Link
    gradients: int
    """The most that are summed."""
    rows: int = 1
    """The federation's."""
    scale: Moments | None = None
    """Of the embeddings, if it is made of those."""

    @classmethod
    def of(
        cls, schema: Schema, modality: str, terms: Terms, sites: int, link: Link, spent: int
    ) -> Self | None:
        """The richest design for a table that the federation has rows for, if there is any.

        A plain cohort's is also one whose gradients most of its `sites` have rows enough to send.
        Where there is none such, a regression's larger sites may still send the poorest. `spent`
        are the numbers that each has sent beside its scales.
        """
        shape, scale = schema.modalities[modality], schema.moments.get(modality)
        if scale is None or not link.outputs:
            return None
        if terms.noised:  # it blurs the counts, so only a clear lack of values shows gaps
            clear = scale.channel_counts < config.NOISY_GAPS * scale.count
            scale = scale.but(counts=np.where(clear, scale.channel_counts, scale.count))
        values = config.SMALL_SITE * scale.count / sites * len(tables.by_column(shape.channels))
        total = values / VALUES_PER_NUMBER
        allowed = numbers_for_model(link, total, total - spent - scale.numbers)
        plans = list(config.PLANS[-1:] if terms.noised else config.PLANS)
        if terms.reading.task:
            plans += config.LAST_PLANS
        for plan in plans:
            curves = AdditiveTerms.of(shape.channels, scale, plan.knots)
            gradients = min(plan.gradients, most_gradients(terms))
            design = cls(curves, shape.channels, link, gradients, scale.count)
            has_rows = scale.count >= plan.rows * design.size * link.outputs
            if not has_rows or design.size > config.MOST_TERMS:
                continue
            is_last = plan == config.LAST_PLANS[-1]
            if terms.standing or terms.privacy or is_last or design.numbers() <= allowed:
                return design
        return None

    @classmethod
    def of_embeddings(cls, scale: Moments, gradients: int, link: Link) -> Self:
        channels = [str(index) for index in range(len(scale.mean))]
        scale = scale.but(variance=frame.floored(scale.variance))
        return cls(
            AdditiveTerms.of(channels, scale, ()), channels, link, gradients, scale.count, scale
        )

    def cells(self, inputs: Inputs, modality: str) -> Array:
        if self.scale is None:
            return inputs.cells(modality)
        return frame.standardise(inputs.embeddings(modality), self.scale)

    def chain(self, modality: str, weight: Array, bias: Array) -> Chain:
        layers: list[Layer] = [self.terms, Affine(weight=weight, bias=bias)]
        if isinstance(self.link, LogLink):
            rate = np.full(1, self.link.rate, "f4")
            layers[1:] = [
                Affine(weight=weight * rate, bias=bias * rate),
                Pointwise(function="exp"),
                Affine(weight=1 / rate[None], bias=-1 / rate),
            ]
        if self.scale is None:
            return Chain(modality=modality, source="cells", layers=layers)
        layers.insert(0, Standardise(scale=self.scale))
        return Chain(modality=modality, source="embeddings", layers=layers)

    @property
    def straight(self) -> int:
        """The number of terms before the hinges."""
        return 1 + len(self.channels) + len(self.terms.gaps)

    @property
    def size(self) -> int:
        return self.straight + self.terms.hinges

    @property
    def kinds(self) -> Array:
        """For each term: 0 for the intercept, 1 if it is straight, and 2 for a hinge."""
        return np.repeat([0, 1, 2], [1, self.straight - 1, self.terms.hinges])

    def numbers(self, whole: bool = False) -> int:
        """The most that a site sends, with the `whole` of the blocks or only those of columns."""
        moments = len(self.blocks[0]) if whole else int(np.triu(self.within_columns).sum())
        if isinstance(self.link, ClassLink):
            return (1 + self.gradients) * self.size * self.link.outputs + moments
        return self.gradient_numbers + moments + self.size * isinstance(self.link, LogLink)

    @property
    def gradient_numbers(self) -> int:
        """Those of regression or survival without the curvature, with counts and losses."""
        return self.gradients * (self.size + 4)

    def matrix(self, cells: Array) -> Array:
        return np.c_[np.ones(len(cells)), self.terms.apply(cells)]

    def blurred(self, cells: Array, patients: Array, fewest: int) -> Array:
        """The matrix without the gaps and the curves that fewer than so many patients stand behind.

        A column with few of them around a knot stays straight.
        """
        matrix = self.matrix(cells)
        straight = matrix[:, 1 : self.straight]
        blurred = small_cells.without_rare_patterns(straight, matrix[:, :1], patients, fewest)
        knots = np.arange(len(self.terms.knots) + 2)
        for column, hinges in self._curves:
            stretches = np.searchsorted(self.terms.knots, matrix[:, column])[:, None]
            counts = small_cells.headcounts(
                (stretches == knots) | (stretches == knots - 1), patients
            )
            is_thin = ((counts > 0) & (counts < fewest)).any()
            if is_thin or (blurred[:, column - 1] != matrix[:, column]).any():
                matrix[:, hinges] = 0
        straight[:] = blurred
        return matrix

    @cached_property
    def blocks(self) -> tuple[Array, ...]:
        """The entries of the terms' second moments that are sent.

        They are those among the straight terms, and those of each column's hinges with each other,
        with that column and with the intercept. An embedding's would span a small site's samples,
        so only its squares are sent.
        """
        if self.scale is not None:
            return np.diag_indices(self.size)
        sent = np.zeros((self.size, self.size), bool)
        sent[: self.straight, : self.straight] = True
        for column, hinges in self._curves:
            sent[np.ix_(np.r_[0, column, hinges], hinges)] = True
        return np.nonzero(np.triu(sent))

    @cached_property
    def within_columns(self) -> Array:
        """(terms, terms): whether two are of one column. A small site sends only those entries."""
        columns = numbered([tables.column_of(name) for name in self.channels])
        hinges = np.repeat(columns[self.terms.bent], len(self.terms.knots))
        owners = np.r_[-1, columns, columns[self.terms.gaps], hinges]
        return owners[:, None] == owners

    def moments(self, entries: Array, floor: float) -> Array:
        """The whole matrix, as if hinges had only their own column in common with other terms.

        No eigenvalue of the straight terms' is under `floor`.
        """
        sent = np.zeros((self.size, self.size))
        sent[self.blocks] = sent[self.blocks[::-1]] = entries
        values, axes = np.linalg.eigh(sent[: self.straight, : self.straight])
        straight = (axes * values.clip(floor)) @ axes.T

        loadings = np.eye(self.size, self.straight)
        unexplained = np.zeros_like(sent)
        for column, hinges in self._curves:
            own = np.array([0, column])
            slopes = np.linalg.solve(straight[np.ix_(own, own)], sent[np.ix_(own, hinges)])
            loadings[np.ix_(hinges, own)] = slopes.T
            explained = sent[np.ix_(hinges, own)] @ slopes
            values, axes = np.linalg.eigh(sent[np.ix_(hinges, hinges)] - explained)
            unexplained[np.ix_(hinges, hinges)] = (axes * values.clip(floor)) @ axes.T
        return loadings @ straight @ loadings.T + unexplained

    @cached_property
    def _curves(self) -> list[tuple[int, Array]]:
        """For each bent column, the position of its straight term and those of its hinges."""
        knots = len(self.terms.knots)
        return [
            (1 + column, self.straight + knots * index + np.arange(knots))
            for index, column in enumerate(self.terms.bent)
        ]


class Rows(NamedTuple):
    """A site's part of the data."""

    link: Link
    matrix: Array
    targets: Array
    weights: Array
    own_intercept: bool
    """The site may move the intercept, at a penalty, so that its case mix bends no slope."""

    @property
    def intercept_penalty(self) -> float:
        return 1 + config.INTERCEPT_PENALTY * len(self.matrix)

    def at(self, point: Array) -> tuple[Derivatives, float]:
        """The derivatives with the site's best intercept, and that intercept's penalty."""
        scores, shift = self.matrix @ point, np.zeros(self.link.outputs)
        penalty = self.intercept_penalty
        derivatives = self.link.derivatives(scores, self.targets, self.weights)
        for _ in range(config.INTERCEPT_STEPS if self.own_intercept else 0):
            gradient = self.weights @ derivatives.residuals + penalty * shift
            step = np.linalg.solve(derivatives.curvature + penalty * np.eye(len(shift)), gradient)
            if np.abs(step).max() < 1e-6:
                break
            shift -= step / max(np.abs(step).max(), 1)
            derivatives = self.link.derivatives(scores + shift, self.targets, self.weights)
        return derivatives, penalty * float(shift @ shift) / 2

    def gradient(self, derivatives: Derivatives) -> Array:
        return (self.matrix.T * self.weights) @ derivatives.residuals

    def second_moments(self, variances: Array) -> Array:
        """The weighted products of the terms, less what the site's own intercept takes up."""
        products = (self.matrix.T * (self.weights * variances)) @ self.matrix
        if not self.own_intercept:
            return products
        held = products[0, 0] + self.link.outputs * self.intercept_penalty
        return products - np.outer(products[0], products[0]) / held

    def own_fit(self, kinds: Array) -> Array:
        """The coefficients from these rows alone, by the same descent as the federation's."""
        moments = self.matrix.T @ self.matrix / len(self.matrix) + 1e-4 * np.eye(len(kinds))
        descent = Descent(np.zeros((len(kinds), self.link.outputs)), moments, kinds)
        squared_rows = len(self.matrix) if isinstance(self.link, NumberLink) else 0
        for _ in range(config.OWN_STEPS):
            point = descent.point
            derivatives = self.link.derivatives(self.matrix @ point, self.targets, self.weights)
            loss = float(self.weights @ derivatives.losses)
            gradient = self.gradient(derivatives)
            descent.take(Evaluation(point, loss, gradient, derivatives.curvature, squared_rows))
            if descent.converged:
                break
        return descent.point

    def contradict(self, others: Array) -> bool:
        """Whether the labels clearly do not follow the other sites' coefficients.

        It is a score test that less than a share of those coefficients holds here. Shuffled labels
        keep none of them, and swapped ones turn them round.
        """
        derivatives, _ = self.at(config.LEAST_AGREEMENT * others)
        scores = self.matrix @ others
        pulls = (derivatives.residuals * (scores - scores.mean(axis=0))).sum(axis=1)
        return bool(pulls.sum() > config.CLEAR_DISAGREEMENT * np.sqrt(pulls @ pulls))


class Fitted(NamedTuple):
    model: Additive
    optimism: Callable[[Inputs, Array], Array] | None = None
    """For some of a site's rows: what each has added to its own logits."""
    without_site: Callable[[], Additive | None] | None = None
    """The model that the other sites' sums alone would give."""


def from_other_sites(fits: Mapping[str, Fitted]) -> dict[str, Fitted]:
    models = {name: fit.without_site() for name, fit in fits.items() if fit.without_site}
    return {name: Fitted(model) for name, model in models.items() if model}
