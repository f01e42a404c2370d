"""`effects=true`: a table's plain regression, as it would be fitted to the pooled complete rows.

It is logistic, linear or Cox's, with no curves or penalty. Each site has an intercept or a baseline
hazard of its own, which it profiles out, so that only the slopes' derivatives leave.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from fedsift.common.records import Array
from fedsift.common.words import counted, some
from fedsift.errors import UserError
from fedsift.maths.cox import PartialLikelihood
from fedsift.maths.labelling import SEVERAL_LABELS
from fedsift.models.findings import Effect, Effects
from fedsift.models.inputs import Inputs
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.schema import events, frame, tables
from fedsift.values import Schema, Terms
from strategies.maths.links import ClassLink, CoxLink, Link, NumberLink
from strategies.maths.newton import Newton, Sums
from strategies.outcomes import link_of
from strategies.statistic import Phase, SiteData, Statistic, Totals

STEPS = 24
MOST_TERMS = 200
USUAL_GRADIENTS = 5
"""A site begins only if it may send this many, and the Hessian twice."""
EVENTS_PER_TERM = 10
_MEASURES = {"": "odds ratio", "regression": "slope", "survival": "hazard ratio"}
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


@dataclass
class _Fit:
    table: str
    positions: list[int]
    """The channels that are terms: all but each column's commonest category."""
    references: list[str]
    newton: Newton
    counts: Counts = field(default_factory=lambda: Counts(0, 0, 0, 0))
    last_step: str = ""
    """The latest to which some site added. `counts` are its."""
    is_abandoned: bool = False

    @classmethod
    def of(cls, totals: Totals) -> "_Fit | None":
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
        fit = _Fit.of(totals)
        if not fit or not fit.positions or fit.newton.is_done or fit.is_abandoned:
            return {}
        size = len(fit.positions)
        fields = {
            (fit.table, "counts"): Field((len(Counts._fields),), 32, 1.0),
            (fit.table, "gradient"): Field((size + 1,), 64, _FINE),
        }
        if fit.newton.wants_hessian:
            fields[fit.table, "hessian"] = Field((size * (size + 1) // 2,), 64, _FINE)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        fit, fields = _Fit.of(totals), self.fields(totals)
        if not (fit and fields and fit.table in site.samples.columns and len(site.samples)):
            return {}
        size, room = len(fit.positions), site.rooms[fit.table]
        short = size + 1 + len(Counts._fields)
        long = short + size * (size + 1) // 2
        usual = (
            long
            if totals.terms.reading.task == "regression"
            else 2 * long + USUAL_GRADIENTS * short
        )
        if room.left < long or room.total < usual:
            return {}

        inputs = site.inputs(totals.schema)
        matrix = inputs.cells(fit.table)[:, fit.positions].astype("f8")
        link, targets, event_count = _targets(inputs, totals)
        if np.isnan(matrix).any() or event_count is None:  # it lacks a column, or all contrast
            return {}
        loss, gradient, hessian = _profiled(link, matrix, targets, fit.newton.point)
        counts = Counts(1, len(matrix), inputs.headcount(fit.table), event_count)
        arrays = {
            (fit.table, "counts"): np.array(counts),
            (fit.table, "gradient"): np.r_[loss, gradient],
            (fit.table, "hessian"): hessian[np.triu_indices(size)],
        }
        return {key: arrays[key] for key in fields}

    def learn(self, totals: Totals) -> None:
        fit, total = _Fit.of(totals), totals[self.name]
        if not (fit and total):
            return
        counts = Counts(*total[fit.table, "counts"].tolist())
        if not counts.rows:
            fit.is_abandoned = True
            return
        fit.counts, fit.last_step = counts, self.name
        hessian = None
        if (fit.table, "hessian") in total:
            upper = np.triu_indices(len(fit.positions))
            hessian = np.zeros((len(fit.positions),) * 2)
            hessian[upper] = hessian[upper[::-1]] = total[fit.table, "hessian"]
        loss, *gradient = total[fit.table, "gradient"]
        fit.newton.take(Sums(counts.rows, loss, np.array(gradient), hessian))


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


# ---- The results ----


def fitted(totals: Totals) -> Effects | None:
    """None unless the study asks for effects."""
    if not totals.terms.effects:
        return None
    reading, fit = totals.terms.reading, _Fit.of(totals)
    measure = _MEASURES[reading.task]
    if not reading.task:
        classes = totals.schema.classes
        measure += f" of '{classes[events.position_of_event(classes, reading.event)]}'"
    if not (fit and fit.counts.rows):
        return Effects(measure=measure, terms=[], notes=[f"No site could add to it. {_NEEDS}"])
    return Effects(measure=measure, terms=[*_terms(fit, totals)], notes=[*_notes(fit, totals)])


_NEEDS = (
    "A site needs every column, enough complete rows for the number of terms, and at least five"
    " patients with an event and five without."
)


def _terms(fit: _Fit, totals: Totals) -> Iterator[Effect]:
    newton, link = fit.newton, link_of(totals)
    channels = totals.schema.modalities[fit.table].channels
    units = frame.deviation(totals.schema.moments[fit.table]).astype("f8")[fit.positions]
    estimates, errors = newton.point / units, np.sqrt(newton.covariance.diagonal()) / units
    reach, tail = ndtri(0.975), ndtr
    are_ratios = not isinstance(link, NumberLink)
    if isinstance(link, NumberLink):
        degrees_of_freedom = max(fit.counts.rows - fit.counts.sites - newton.rank, 1)
        estimates = estimates * link.deviation
        errors = errors * link.deviation * np.sqrt(2 * max(newton.loss, 0) / degrees_of_freedom)
        reach, tail = stdtrit(degrees_of_freedom, 0.975), partial(stdtr, degrees_of_freedom)

    for index, position in enumerate(fit.positions):
        estimate, error = estimates[index], errors[index]
        ends = estimate + reach * error * np.array([0, -1, 1])
        if note := _why_none(newton, index, is_huge=are_ratios and abs(ends).max() > 700):
            yield Effect(term=channels[position], note=note)
            continue
        middle, low, high = (np.exp(ends) if are_ratios else ends).tolist()
        p = 2 * tail(-abs(estimate) / max(error, 1e-300))
        yield Effect(term=channels[position], estimate=middle, low=low, high=high, p=float(p))


def _why_none(newton: Newton, index: int, is_huge: bool) -> str:
    if newton.constant[index]:
        return "it does not vary within any site, or too few patients at each have it"
    if newton.collinear[index]:
        return "it is collinear with other terms. Leave one of them out with 'ignore'"
    if not newton.is_done:
        return (
            "the fit did not converge within the numbers that sites may send, as when there are"
            " too many terms, or some separate the outcome. Leave columns out with 'ignore'"
        )
    if newton.runaway[index]:
        return "separation: it predicts the outcome perfectly, so its estimate is infinite"
    return "its ratio for one unit is too large to write. Use a smaller unit" if is_huge else ""


def _notes(fit: _Fit, totals: Totals) -> Iterator[str]:
    counts, task = fit.counts, totals.terms.reading.task
    with_events = "" if task == "regression" else f", with {counts.events:.0f} events"
    sites = counted(int(counts.sites), "site")
    yield f"It rests on {counts.rows:.0f} complete rows at {sites}{with_events}."
    if fit.references:
        yield f"The references are {some(fit.references, MOST_TERMS)}."
    if counts.sites < totals.sites:
        parts = totals.by_site(fit.last_step)
        absent = [site for site, part in parts.items() if not part[fit.table, "counts"].any()]
        names = some(absent) if absent else counted(totals.sites - int(counts.sites), "site")
        yield f"It leaves out {names}. {_NEEDS}"
    if counts.patients < counts.rows:
        yield "A patient's several rows count as independent, so the intervals are too narrow."
    rarer = counts.events if task else min(counts.events, counts.rows - counts.events)
    if task != "regression" and rarer < EVENTS_PER_TERM * fit.newton.rank:
        yield f"With under {EVENTS_PER_TERM} events a term, the ratios may be too far from one."
