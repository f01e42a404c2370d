"""The statistics that fit each additive model, plain, masked, noised or in visits.

    links        for a number: whether a table's terms add or multiply
    curvature    once: the terms' second moments, and the site's own coefficients to start from
    gradient-N   the loss and its gradient at the latest coefficients, until those have settled

A visitor's parts stay in the totals while later visitors move the coefficients. So it also tells
the point that they were made at. To first order, gradients at many points add up to the gradient
at their mean.
"""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from fedsift.common.records import Array
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.values import Schema, Terms
from strategies import effects
from strategies.maths.links import ClassLink, CoxLink, LogLink
from strategies.outcomes import embedding_scales, link_of, scale_of
from strategies.sift import config
from strategies.sift.estimators.additive import (
    Design,
    Fitted,
    Rows,
    most_gradients,
    numbers_for_model,
)
from strategies.sift.estimators.curves import curves_of
from strategies.sift.estimators.progress import Progress
from strategies.site.summaries import most_directions
from strategies.statistic import Phase, SiteData, Statistic, Totals, bounded_field


def statistics(layout: Schema, terms: Terms) -> list[Statistic]:
    """There are none in visits under noise, where a site would pay for each new frame twice."""
    if not (_tables(layout) or terms.reading.task) or (terms.noised and terms.standing):
        return []
    first = [Links()] if terms.reading.task == "regression" else []
    return [*first, Curvature(), *(Gradient(step + 1) for step in range(most_gradients(terms)))]


class Links(Statistic):
    name = "links"
    about = "the squared error of its own fit, with terms that add and with terms that multiply"
    phase = Phase.REFINING

    def fields(self, totals: Totals) -> dict[Key, Field]:
        scale = scale_of(totals)
        if not 0 < scale.deviation < config.WIDEST_AMOUNT * scale.mean:
            return {}
        return {(name, "losses"): Field((2,)) for name in _table_designs(totals)}

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        scale, arrays = scale_of(totals), {}
        for name, key in self.fields(totals):
            design = _table_designs(totals)[name]
            if name not in site.samples.columns or not site.samples.columns[name].present.any():
                continue
            adding = _rows(site, totals, name, design)._replace(own_intercept=False)
            multiplying = adding._replace(link=LogLink(scale.mean, scale.deviation))
            if len(adding.matrix) >= config.ROWS_PER_TERM * design.size:
                fits = [rows.at(rows.own_fit(design.kinds))[0] for rows in (adding, multiplying)]
                arrays[name, key] = np.array([fit.losses.sum() for fit in fits])
        return arrays

    def learn(self, totals: Totals) -> None:
        scale = scale_of(totals)
        for (name, _), (adding, multiplying) in totals[self.name].items():
            if multiplying < (1 - config.LOG_LINK_GAIN) * adding:
                totals.derived[LogLink, name] = LogLink(scale.mean, scale.deviation)


class _OfRows(Statistic):
    about = "sums from which the regression is fitted"
    phase = Phase.REFINING

    @abstractmethod
    def designs(self, totals: Totals) -> dict[str, Design]:
        """The modalities that it is summed for."""

    @abstractmethod
    def fields_of(self, design: Design, terms: Terms) -> dict[str, tuple[Field, float]]:
        """Each field with its bound, and its share of the statistic's privacy budget."""

    @abstractmethod
    def arrays_of(self, rows: Rows, room: float, totals: Totals, modality: str) -> dict[str, Array]:
        """Nothing, if the design takes more numbers than there is `room` for."""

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
            inputs = site.inputs(totals.schema)
            directions = most_directions(inputs.headcount(name), inputs.fewest(name))
            if design.scale and directions < design.gradients and not totals.terms.masked:
                continue  # its gradients would span its samples
            rows = _rows(site, totals, name, design)
            room = numbers_for_model(design.link, *site.rooms_before(Curvature.name)[name])
            if parts := self.arrays_of(rows, room, totals, name):
                targets = inputs.targets[inputs.present(name)]
                parts["counts"] = np.r_[rows.weights @ targets, rows.weights.sum()]
                arrays |= {(name, key): part for key, part in parts.items()}
        return arrays


class Curvature(_OfRows):
    name = "curvature"
    budget_weight = config.BUDGET_WEIGHTS["curvature"]

    def designs(self, totals: Totals) -> dict[str, Design]:
        terms, designs = totals.terms, _table_designs(totals)
        for name, scale in embedding_scales(totals).items():
            samples = (
                scale.count if terms.masked else config.SMALL_SITE * scale.count / totals.sites
            )
            directions = most_directions(int(samples), terms.reading.min_class_size)
            gradients = min(max(directions, config.FEW_GRADIENTS), most_gradients(terms))
            designs[name] = Design.of_embeddings(scale, gradients, link_of(totals))
        return designs

    def fields_of(self, design: Design, terms: Terms) -> dict[str, tuple[Field, float]]:
        entries = (len(design.blocks[0]) + 1,)
        about = "how the additive model's terms vary together"
        fields = {"moments": (Field(entries, 32, 2.0**-6, design.size + 1, about), 0.96)}
        if _uses_own_fits(design, terms):
            fields["fits"] = Field((1,), 16, 1.0, about="1 if it has rows enough to add to it"), 0
            about = "the coefficients of its own additive model"
            fields["start"] = (
                Field((design.size, design.link.outputs), 40, 2.0**-10, about=about),
                0,
            )
        return fields

    def arrays_of(self, rows: Rows, room: float, totals: Totals, modality: str) -> dict[str, Array]:
        design = self.designs(totals)[modality]
        if design.numbers() > room:
            return {}
        arrays: dict[str, Array] = {}
        variances = np.ones(len(rows.matrix))
        if isinstance(design.link, CoxLink):
            variances = rows.at(np.zeros((design.size, 1)))[0].variances
        elif _uses_own_fits(design, totals.terms):
            own = _own_fit(rows, totals, modality, design)
            has_contrast = bool((rows.targets != rows.targets[0]).any())
            arrays = {"start": own * has_contrast, "fits": np.full(1, float(has_contrast))}
            variances = rows.at(own)[0].variances
        moments = rows.second_moments(variances)
        if design.numbers(whole=True) > room:
            moments *= design.within_columns
        return arrays | {"moments": np.r_[moments[design.blocks], rows.weights @ variances]}

    def learn(self, totals: Totals) -> None:
        for name, design in self.designs(totals).items():
            noise = totals.noise(self.name, (name, "moments"))
            if progress := Progress.begun(name, design, _of(name, totals[self.name]), noise):
                totals.derived[Progress, name] = progress

    def report(self, totals: Totals) -> dict[str, Any]:
        curves = [curve for fit in fitted(totals).values() for curve in fit.model.curves]
        return {"curves": [curve.model_dump() for curve in curves]} if curves else {}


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
        is_softmax = isinstance(design.link, ClassLink) and design.link.labels.exclusive
        residual = 2**0.5 if is_softmax else outputs**0.5
        about = "the gradient of the additive model's loss"
        fields = {
            "gradient": (Field(shape, 40, 2.0**-12, residual * design.size**0.5, about), 0.88),
            "loss": (Field((1,), bound=config.MOST_LOSS * outputs, about="that loss"), 0.04),
            "link": (Field((outputs, outputs), 40, 2.0**-12, residual / 2, "its curvature"), 0.04),
        }
        if _uses_own_fits(design, terms):
            about = "the gradient and the curvature of the shared intercept"
            fields["intercept"] = Field((outputs + 1, outputs), 40, 2.0**-12, about=about), 0
        if terms.standing:
            about = "the coefficients that it was sent, times its rows"
            fields["point"] = Field(shape, 48, 2.0**-12, about=about), 0
        return fields

    def arrays_of(self, rows: Rows, room: float, totals: Totals, modality: str) -> dict[str, Array]:
        progress, terms = _progress(totals).get(modality), totals.terms
        if not progress:
            return {}
        # Some sites' curvature serves all. A site with classes must have sent its own fit.
        design = progress.design
        numbers = design.gradient_numbers if terms.reading.task else design.numbers()
        if numbers > room:
            return {}
        point = progress.descent.point
        if not terms.is_summed and _is_at_odds(rows, totals, modality):
            return {}
        derivatives, penalty = rows.at(point)
        most_loss = config.MOST_LOSS * rows.link.outputs if terms.noised else math.inf
        arrays = {
            "gradient": rows.gradient(derivatives),
            "loss": np.array([rows.weights @ derivatives.losses.clip(max=most_loss) + penalty]),
            "link": derivatives.curvature,
        }
        if _uses_own_fits(design, terms):
            shared, _ = rows._replace(own_intercept=False).at(point)
            arrays["intercept"] = np.vstack([rows.weights @ shared.residuals, shared.curvature])
        if terms.standing:
            arrays["point"] = point * rows.weights.sum()
        return arrays

    def learn(self, totals: Totals) -> None:
        for name, progress in _progress(totals).items():
            total = _of(name, totals[self.name])
            noises = [totals.noise(self.name, (name, key)) for key in ("gradient", "link") if total]
            progress.take(self.name, total, *noises)


def fitted(totals: Totals, others: dict[str, Arrays] | None = None) -> dict[str, Fitted]:
    """The additive model of each modality that has had a gradient summed.

    `others` are the totals without one site's parts.
    """
    fits, terms, schema = {}, totals.terms, totals.schema
    for name, progress in _progress(totals).items():
        if not (model := progress.model()):
            continue
        if schema.modalities[name].flexible and not terms.noised:
            model.curves = curves_of(progress, schema, terms.reading.event)
        by_statistic = {key: _of(name, arrays) for key, arrays in (others or {}).items()}
        fits[name] = progress.fitted(model, by_statistic)
    return fits


def _of(modality: str, arrays: Arrays) -> dict[str, Array]:
    return {key: array for (name, key), array in arrays.items() if name == modality}


def _table_designs(totals: Totals) -> dict[str, Design]:
    designs = {}
    for name in _tables(totals.schema):
        link = totals.derived.get((LogLink, name)) or link_of(totals)
        design = Design.of(
            totals.schema, name, totals.terms, totals.sites, link, effects.numbers_sent(totals)
        )
        if design and name not in embedding_scales(totals):
            designs[name] = design
    return designs


def _tables(schema: Schema) -> list[str]:
    shapes = schema.modalities
    return [name for name in shapes if shapes[name].kind == "table" and shapes[name].revision]


def _progress(totals: Totals) -> dict[str, Progress]:
    keys = {name: (Progress, name) for name in totals.schema.modalities}
    return {name: totals.derived[key] for name, key in keys.items() if key in totals.derived}


def _rows(site: SiteData, totals: Totals, modality: str, design: Design) -> Rows:
    """The site's rows. Under noise a long row counts for less."""
    inputs = site.inputs(totals.schema)
    present = inputs.present(modality)
    cells = design.cells(inputs, modality)[present]
    targets = inputs.truth[present]
    weights = site.weights[present]
    if totals.terms.noised:
        matrix = design.matrix(cells)
        shortened = weights * np.minimum(1, design.size / (matrix**2).sum(axis=1))
        return Rows(design.link, matrix, targets, shortened, own_intercept=False)
    if design.scale:
        return Rows(design.link, design.matrix(cells), targets, weights, own_intercept=True)
    matrix = design.blurred(cells, inputs.patients(modality)[present], inputs.fewest(modality))
    return Rows(design.link, matrix, targets, weights, own_intercept=True)


def _uses_own_fits(design: Design, terms: Terms) -> bool:
    """Whether sites send a start and the shared intercept's gradient. Other links do without."""
    return isinstance(design.link, ClassLink | LogLink) and not terms.noised


def _own_fit(rows: Rows, totals: Totals, modality: str, design: Design) -> Array:
    """It is kept with the site's totals, since every gradient asks for it."""
    key = "own fit", modality, len(rows.matrix)
    if key not in totals.derived:
        totals.derived[key] = rows.own_fit(design.kinds)
    return totals.derived[key]


def _is_at_odds(rows: Rows, totals: Totals, modality: str) -> bool:
    """Whether the site's labels contradict the mean of the other sites' own fits.

    A masked site must not ask: a forged total could make all its peers hold back.
    """
    total = totals[Curvature.name]
    other_sites = total[modality, "fits"][0] - 1
    if other_sites < config.FEWEST_TO_COMPARE - 1:
        return False
    own = _own_fit(rows, totals, modality, _progress(totals)[modality].design)
    return rows.contradict((total[modality, "start"] - own) / other_sites)
