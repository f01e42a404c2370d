"""The statistics that fit the plain regression: its derivatives, step by step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import some
from fedsift.errors import UserError
from fedsift.maths.cox import PartialLikelihood
from fedsift.maths.labelling import SEVERAL_LABELS
from fedsift.models.inputs import Inputs
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.schema import events, frame, tables
from fedsift.values import Schema, Terms
from strategies.maths.links import ClassLink, CoxLink, Link
from strategies.maths.newton import Newton, Sums
from strategies.outcomes import link_of
from strategies.statistic import Phase, SiteData, Statistic, Totals

STEPS = 24
MOST_TERMS = 200
USUAL_GRADIENTS = 5
"""A site begins only if it may send this many, and the Hessian twice."""
_FINE = 2.0**-26


def statistics(terms: Terms) -> list[Statistic]:
    return [Step(number + 1) for number in range(STEPS)] if terms.effects else []


def table_in(schema: Schema, terms: Terms) -> str:
    """The table that is regressed on. Raises UserError if the data can have no such regression."""
    names = [name for name, shape in schema.modalities.items() if shape.kind == "table"]
    if len(names) != 1:
        raise UserError(f"Setting 'effects' needs one table, and the data has {len(names)}.")
    if not (terms.reading.task or schema.has_two_classes):
        raise UserError(
            f"Setting 'effects' gives odds ratios for two classes, and here are"
            f" {some(schema.classes)}. Merge them into two, or set 'task'."
        )
    if len(schema.modalities[names[0]].channels) > MOST_TERMS:
        raise UserError(f"Setting 'effects' takes up to {MOST_TERMS} terms. Leave columns out.")
    return names[0]


class Counts(NamedTuple):
    sites: float
    rows: float
    patients: float
    events: float
    withheld: float
    """Complete rows that their site may not use."""
    odd_sites: float
    """Those where a column seems to be in other units."""


@dataclass
class Regression:
    table: str
    positions: list[int]
    """The channels that are terms: all but each column's commonest category."""
    references: list[str]
    newton: Newton
    counts: Counts = field(default_factory=lambda: Counts(0, 0, 0, 0, 0, 0))
    last_step: str = ""
    """The latest with a Hessian. `counts` are its."""
    is_abandoned: bool = False

    @classmethod
    def of(cls, totals: Totals) -> "Regression | None":
        """None if no site may tell the table's scales."""
        table = table_in(totals.schema, totals.terms)
        if cls not in totals.derived and (scale := totals.schema.moments.get(table)):
            channels = totals.schema.modalities[table].channels
            references = [
                max(positions, key=lambda position: scale.mean[position])
                for positions in tables.by_column(channels).values()
                if all(tables.category_of(channels[position]) for position in positions)
            ]
            kept = [position for position in range(len(channels)) if position not in references]
            spans = np.where(frame.is_binary(scale), 1 / frame.deviation(scale), 2)[kept]
            newton = Newton(spans, is_quadratic=totals.terms.reading.task == "regression")
            totals.derived[cls] = cls(table, kept, [channels[at] for at in references], newton)
        return totals.derived.get(cls)


class Step(Statistic):
    about = "the derivatives of the plain regression"
    phase = Phase.REFINING
    rows = "complete"
    by_site = True

    def __init__(self, number: int) -> None:
        self.name, self._number = f"effects-{number}", number

    def fields(self, totals: Totals) -> dict[Key, Field]:
        fit = Regression.of(totals)
        if not fit or not fit.positions or fit.newton.is_done or fit.is_abandoned:
            return {}
        size = len(fit.positions)
        fields = {
            (fit.table, "rows"): Field((1,), 32, 1.0),
            (fit.table, "gradient"): Field((size + 1,), 64, _FINE),
        }
        if fit.newton.wants_hessian:
            fields[fit.table, "counts"] = Field((len(Counts._fields),), 32, 1.0)
            fields[fit.table, "hessian"] = Field((size * (size + 1) // 2,), 64, _FINE)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        fit, fields = Regression.of(totals), self.fields(totals)
        if not (fit and fields and fit.table in site.samples.columns and len(site.samples)):
            return {}
        size, room = len(fit.positions), site.rooms[fit.table]
        short = size + 2
        long = short + len(Counts._fields) + size * (size + 1) // 2
        usual = (
            long
            if totals.terms.reading.task == "regression"
            else 2 * long + USUAL_GRADIENTS * short
        )
        if room.left < long or room.total < usual:
            return {}

        inputs = site.inputs(totals.schema)
        # The values count as they were recorded, even where the model has the site's own scales.
        scale = totals.schema.moments[fit.table]
        values = inputs.values(fit.table).astype("f8")
        matrix = ((values - scale.mean) / frame.deviation(scale))[:, fit.positions]
        link, targets, event_count = _targets(inputs, totals)
        if np.isnan(matrix).any() or event_count is None:  # it lacks a column, or all contrast
            return {}
        loss, gradient, hessian = _profiled(link, matrix, targets, fit.newton.point)
        is_odd = not np.array_equal(inputs.schema.moments[fit.table].mean, scale.mean)
        patients = inputs.headcount(fit.table)
        counts = Counts(1, len(matrix), patients, event_count, site.withheld, is_odd)
        arrays = {
            (fit.table, "rows"): np.array([len(matrix)]),
            (fit.table, "counts"): np.array(counts),
            (fit.table, "gradient"): np.r_[loss, gradient],
            (fit.table, "hessian"): hessian[np.triu_indices(size)],
        }
        return {key: arrays[key] for key in fields}

    def learn(self, totals: Totals) -> None:
        fit, total = Regression.of(totals), totals[self.name]
        if not (fit and total):
            return
        (rows,) = total[fit.table, "rows"]
        if not rows:
            fit.is_abandoned = True
            return
        hessian = None
        if (fit.table, "hessian") in total:
            fit.counts, fit.last_step = Counts(*total[fit.table, "counts"].tolist()), self.name
            upper = np.triu_indices(len(fit.positions))
            hessian = np.zeros((len(fit.positions),) * 2)
            hessian[upper] = hessian[upper[::-1]] = total[fit.table, "hessian"]
        loss, *gradient = total[fit.table, "gradient"]
        fit.newton.take(Sums(rows, loss, np.array(gradient), hessian))


def _targets(inputs: Inputs, totals: Totals) -> tuple[Link, Array, float | None]:
    """The link, the site's targets for it, and its events. Those are None if it can add nothing."""
    reading = totals.terms.reading
    if reading.task:
        link, targets = link_of(totals), inputs.truth
        happened = targets[:, 1]
    else:
        event = events.position_of_event(totals.schema.classes, reading.event)
        link, targets = ClassLink(SEVERAL_LABELS, 1), inputs.targets[:, [event]]
        happened = targets[:, 0]
    lacks_events = reading.task != "regression" and not happened.any()
    has_only_events = not reading.task and happened.all()
    return link, targets, None if lacks_events or has_only_events else float(happened.sum())


def _profiled(
    link: Link, matrix: Array, targets: Array, point: Array
) -> tuple[float, Array, Array]:
    """The loss, its gradient and its Hessian, at the site's best intercept."""
    scores, weights = matrix @ point, np.ones(len(matrix))
    for _ in range(100):
        derivatives = link.derivatives(scores[:, None], targets, weights)
        step = derivatives.residuals.sum() / max(derivatives.curvature.item(), 1e-12)
        if abs(step) < 1e-10:
            break
        scores = scores - np.clip(step, -2, 2)

    variances = derivatives.variances
    centred = matrix - variances @ matrix / max(variances.sum(), 1e-12)
    if isinstance(link, CoxLink):
        hessian = PartialLikelihood(scores, *targets.T).information(centred)
    else:
        hessian = (centred.T * variances) @ centred
    return float(derivatives.losses.sum()), centred.T @ derivatives.residuals[:, 0], hessian


def numbers_sent(totals: Totals) -> int:
    """By a site that has had a part in every step so far."""
    steps = (totals[step.name] for step in statistics(totals.terms) if step.name in totals.taken)
    return sum(array.size for total in steps for array in total.values())
