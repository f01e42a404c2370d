"""The statistics that fit each table's additive model, plain, masked, noised or in visits.

    curvature    once: the terms' second moments, and the site's own coefficients to start from
    gradient-N   the loss and its gradient at the latest coefficients, until those have settled

A visitor's parts stay in the totals while later visitors move the coefficients. So it also tells
the point that they were made at. To first order, gradients at many points add up to the gradient
at their mean.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.labelling import SMOOTHING
from fedsift.models.experts import Chain
from fedsift.models.layers import Affine, Layer
from fedsift.models.model import Additive
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.values import Schema, Terms
from strategies.sift import config
from strategies.sift.estimators.additive import Design, Fitted, Rows, most_gradients
from strategies.sift.estimators.descent import Descent, Evaluation
from strategies.statistic import Phase, Room, SiteData, Statistic, Totals, bounded_field


def statistics(layout: Schema, terms: Terms) -> list[Statistic]:
    """There are none in visits under noise, where a site would pay for each new frame twice."""
    if not _tables(layout) or (terms.noised and terms.standing):
        return []
    return [Curvature(), *(Gradient(step + 1) for step in range(most_gradients(terms)))]


@dataclass
class _Progress:
    design: Design
    descent: Descent
    counts: Array
    """Of each class, and last of all rows."""
    offset: Array | float = 0.0
    """What makes the intercept right for all rows together, where no site has its own."""


class _OfRows(Statistic):
    about = "sums from which the regression is fitted"
    phase = Phase.REFINING

    @abstractmethod
    def designs(self, totals: Totals) -> dict[str, Design]:
        """The tables that it is summed for."""

    @abstractmethod
    def fields_of(self, design: Design, terms: Terms) -> dict[str, tuple[Field, float]]:
        """Each field with its bound, and its share of the statistic's privacy budget."""

    @abstractmethod
    def arrays_of(self, rows: Rows, room: Room, totals: Totals, table: str) -> dict[str, Array]:
        """Nothing, if the site has too few rows for the design."""

    def fields(self, totals: Totals) -> dict[Key, Field]:
        designs, schema = self.designs(totals), totals.schema
        most_labels = len(schema.classes) if schema.multi_label else 1
        about = "the rows of each class, and of all"
        counts = Field((len(schema.classes) + 1,), 32, 1.0, (most_labels + 1) ** 0.5, about)
        fields = {}
        for name, design in designs.items():
            shared_out = {"counts": (counts, 0.04)} | self.fields_of(design, totals.terms)
            for key, (field, share) in shared_out.items():
                if totals.terms.noised and field.bound:
                    part = share / len(designs)
                    field = bounded_field(field.shape, field.bound**2, part, field.about)
                fields[name, key] = field
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        arrays: Arrays = {}
        for name, design in self.designs(totals).items():
            if name not in site.samples.columns or not site.samples.columns[name].present.any():
                continue
            rows = _rows(site, totals, name, design)
            if parts := self.arrays_of(rows, site.rooms[name], totals, name):
                parts["counts"] = np.r_[rows.weights @ rows.targets, rows.weights.sum()]
                arrays |= {(name, key): part for key, part in parts.items()}
        return arrays


class Curvature(_OfRows):
    name = "curvature"
    budget_weight = config.BUDGET_WEIGHTS["curvature"]

    def designs(self, totals: Totals) -> dict[str, Design]:
        schema = totals.schema
        designs = {
            name: Design.of(schema, name, totals.terms, totals.sites) for name in _tables(schema)
        }
        return {name: design for name, design in designs.items() if design}

    def fields_of(self, design: Design, terms: Terms) -> dict[str, tuple[Field, float]]:
        entries = (len(design.blocks[0]) + 1,)
        about = "how the additive model's terms vary together"
        fields = {"moments": (Field(entries, 32, 2.0**-6, design.size + 1, about), 0.96)}
        if not terms.noised:
            fields["fits"] = Field((1,), 16, 1.0, about="1 if it has rows enough to add to it"), 0
            about = "the coefficients of its own additive model"
            fields["start"] = (
                Field((design.size, design.link.outputs), 40, 2.0**-10, about=about),
                0,
            )
        return fields

    def arrays_of(self, rows: Rows, room: Room, totals: Totals, table: str) -> dict[str, Array]:
        design = self.designs(totals)[table]
        if not _may_send(design, room):
            return {}
        arrays: dict[str, Array] = {}
        variances = np.ones(len(rows.matrix))
        if not totals.terms.noised:
            own = _own_fit(rows, totals, table, design)
            has_contrast = bool((rows.targets != rows.targets[0]).any())
            arrays = {"start": own * has_contrast, "fits": np.full(1, float(has_contrast))}
            variances = rows.at(own)[0].variances
        moments = rows.second_moments(variances)
        if not _may_send(design, room, whole=True):
            moments *= design.within_columns
        return arrays | {"moments": np.r_[moments[design.blocks], rows.weights @ variances]}

    def learn(self, totals: Totals) -> None:
        total = totals[self.name]
        for name, design in self.designs(totals).items():
            counts = total[name, "counts"].clip(0)
            *entries, weight = total[name, "moments"]
            if counts[-1] < 1 or weight <= 0:
                continue
            noise = totals.noise(self.name, (name, "moments")) * design.size**0.5
            moments = design.moments(np.array(entries) / weight, noise / weight + 1e-4)
            start = np.zeros((design.size, design.link.outputs))
            start[0] = design.link.to_logits @ _log_prior(design, counts)
            if (name, "start") in total:
                if total[name, "fits"][0] < 0.5:  # the sites' own intercepts would explain all
                    continue
                start = total[name, "start"] / total[name, "fits"][0]
            descent = Descent(start, moments, design.kinds)
            totals.derived[_Progress, name] = _Progress(design, descent, counts)


class Gradient(_OfRows):
    budget_weight = config.BUDGET_WEIGHTS["gradient"]

    def __init__(self, step: int) -> None:
        self.name, self._step = f"gradient-{step}", step

    def designs(self, totals: Totals) -> dict[str, Design]:
        """A visitor's fields must not change with the totals, or its parts would lapse."""
        if totals.terms.standing:
            return Curvature().designs(totals)
        return {
            name: progress.design
            for name, progress in _progress(totals).items()
            if self._step <= progress.design.gradients
            and (totals.terms.noised or not progress.descent.converged)
        }

    def fields_of(self, design: Design, terms: Terms) -> dict[str, tuple[Field, float]]:
        outputs = design.link.outputs
        shape = design.size, outputs
        residual = 2**0.5 if design.link.labels.exclusive else outputs**0.5
        about = "the gradient of the additive model's loss"
        fields = {
            "gradient": (Field(shape, 40, 2.0**-12, residual * design.size**0.5, about), 0.88),
            "loss": (Field((1,), bound=config.MOST_LOSS * outputs, about="that loss"), 0.04),
            "link": (Field((outputs, outputs), 40, 2.0**-12, residual / 2, "its curvature"), 0.04),
        }
        if not terms.noised:
            about = "the gradient and the curvature of the shared intercept"
            fields["intercept"] = Field((outputs + 1, outputs), 40, 2.0**-12, about=about), 0
        if terms.standing:
            about = "the coefficients that it was sent, times its rows"
            fields["point"] = Field(shape, 48, 2.0**-12, about=about), 0
        return fields

    def arrays_of(self, rows: Rows, room: Room, totals: Totals, table: str) -> dict[str, Array]:
        progress, terms = _progress(totals).get(table), totals.terms
        if not (progress and _may_send(progress.design, room)):
            return {}
        point = progress.descent.point
        if not terms.privacy and _is_at_odds(rows, totals, table):
            return {}
        derivatives, penalty = rows.at(point)
        most_loss = config.MOST_LOSS * rows.link.outputs if terms.noised else math.inf
        arrays = {
            "gradient": rows.gradient(derivatives),
            "loss": np.array([rows.weights @ derivatives.losses.clip(max=most_loss) + penalty]),
            "link": derivatives.curvature,
        }
        if not terms.noised:
            shared, _ = rows._replace(own_intercept=False).at(point)
            arrays["intercept"] = np.vstack([rows.weights @ shared.residuals, shared.curvature])
        if terms.standing:
            arrays["point"] = point * rows.weights.sum()
        return arrays

    def learn(self, totals: Totals) -> None:
        total, noised = totals[self.name], totals.terms.noised
        for name, progress in _progress(totals).items():
            counts, descent = total.get((name, "counts"), np.zeros(1)).clip(0), progress.descent
            if counts[-1] < 1:
                descent.converged = True
                continue
            if not noised and counts[-1] != progress.counts[-1]:
                descent.history.clear()  # they are of other rows
            progress.counts = counts
            point = total[name, "point"] / counts[-1] if (name, "point") in total else descent.point
            curvature = (total[name, "link"] + total[name, "link"].T) / 2
            curvature += 2 * totals.noise(self.name, (name, "link")) * np.eye(len(curvature))
            latest = Evaluation(point, total[name, "loss"][0], total[name, "gradient"], curvature)
            if (name, "intercept") in total:
                gradient, *hessian = total[name, "intercept"]
                step = np.linalg.lstsq(np.eye(len(gradient)) + hessian, gradient)[0]
                progress.offset = -step.clip(-config.LONGEST_STEP, config.LONGEST_STEP)
            descent.take(latest, totals.noise(self.name, (name, "gradient")))


def fitted(totals: Totals) -> dict[str, Fitted]:
    """The additive model of each table that has had a gradient summed."""
    models = {}
    for name, progress in _progress(totals).items():
        design, descent = progress.design, progress.descent
        if not descent.history:
            continue
        coefficients = (descent.point @ design.link.to_logits).astype("f4")
        intercept = (descent.point[0] + progress.offset) @ design.link.to_logits
        bias = (intercept - _log_prior(design, progress.counts)).astype("f4")
        layers: list[Layer] = [design.terms, Affine(weight=coefficients[1:], bias=bias)]
        chain = Chain(modality=name, source="cells", layers=layers)
        model = Additive(chain=chain, trust=1 - descent.noise_share)
        models[name] = Fitted(model, partial(_optimism, design, descent))
    return models


def _optimism(design: Design, descent: Descent, cells: Array, targets: Array) -> Array:
    """To leave a row out moves its scores by its leverage times its residual, to first order."""
    matrix = design.matrix(cells)
    derivatives = design.link.derivatives(matrix @ descent.point, targets, np.ones(len(cells)))
    inverse = descent.inverse(descent.history[-1].curvature)
    centred = matrix - matrix.mean(axis=0)  # the site's own intercept takes up the rest
    return -inverse.for_each_row(centred, derivatives.residuals) @ design.link.to_logits


def _tables(schema: Schema) -> list[str]:
    shapes = schema.modalities
    return [name for name in shapes if shapes[name].kind == "table" and shapes[name].revision]


def _progress(totals: Totals) -> dict[str, _Progress]:
    keys = {name: (_Progress, name) for name in _tables(totals.schema)}
    return {name: totals.derived[key] for name, key in keys.items() if key in totals.derived}


def _log_prior(design: Design, counts: Array) -> Array:
    return design.link.labels.logits((counts[:-1] + SMOOTHING) / (counts.max() + 2 * SMOOTHING))


def _rows(site: SiteData, totals: Totals, table: str, design: Design) -> Rows:
    """The site's rows. Under noise a long row counts for less."""
    inputs = site.inputs(totals.schema)
    present = inputs.present(table)
    cells, targets = inputs.cells(table)[present], inputs.targets[present]
    weights = site.weights[present]
    if totals.terms.noised:
        matrix = design.matrix(cells)
        shortened = weights * np.minimum(1, design.size / (matrix**2).sum(axis=1))
        return Rows(design.link, matrix, targets, shortened, own_intercept=False)
    matrix = design.blurred(cells, inputs.patients(table)[present], inputs.fewest(table))
    return Rows(design.link, matrix, targets, weights, own_intercept=True)


def _may_send(design: Design, room: Room, whole: bool = False) -> bool:
    return design.numbers(whole) <= config.ADDITIVE_SHARE * room.total


def _own_fit(rows: Rows, totals: Totals, table: str, design: Design) -> Array:
    """It is kept with the site's totals, since every gradient asks for it."""
    key = "own fit", table, len(rows.matrix)
    if key not in totals.derived:
        totals.derived[key] = rows.own_fit(design.kinds)
    return totals.derived[key]


def _is_at_odds(rows: Rows, totals: Totals, table: str) -> bool:
    """Whether the site's labels contradict the mean of the other sites' own fits.

    A masked site must not ask: a forged total could make all its peers hold back.
    """
    total = totals[Curvature.name]
    other_sites = total[table, "fits"][0] - 1
    if other_sites < config.FEWEST_TO_COMPARE - 1:
        return False
    own = _own_fit(rows, totals, table, _progress(totals)[table].design)
    return rows.contradict((total[table, "start"] - own) / other_sites)
