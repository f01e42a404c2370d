"""The plain regression's estimates with their intervals, or why a term has none."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import ndtr, stdtr, stdtrit

from fedsift.common.words import counted, some
from fedsift.maths.intervals import Z
from fedsift.models.findings import Effect, Effects
from fedsift.schema import events, frame
from strategies.effects.steps import MOST_TERMS, Regression
from strategies.maths.links import NumberLink
from strategies.maths.newton import Newton
from strategies.outcomes import link_of
from strategies.statistic import Totals

EVENTS_PER_TERM = 10
_MEASURES = {"": "odds ratio", "regression": "slope", "survival": "hazard ratio"}


def fitted(totals: Totals) -> Effects | None:
    """None unless the study asks for effects."""
    if not totals.terms.effects:
        return None
    reading, fit = totals.terms.reading, Regression.of(totals)
    measure = _MEASURES[reading.task]
    if not reading.task:
        measure += f" of '{_event(totals)}'"
    if not (fit and fit.counts.rows):
        return Effects(
            measure=measure, terms=[], notes=[f"No site could add to it. {_needs(reading.task)}"]
        )
    return Effects(measure=measure, terms=[*_terms(fit, totals)], notes=[*_notes(fit, totals)])


def _event(totals: Totals) -> str:
    classes = totals.schema.classes
    return classes[events.position_of_event(classes, totals.terms.reading.event)]


def _needs(task: str) -> str:
    needs = "A site needs every column, and complete rows enough for the number of terms"
    if task == "regression":
        return f"{needs}."
    return f"{needs}. It also needs five patients with an event, and five without."


def _terms(fit: Regression, totals: Totals) -> Iterator[Effect]:
    newton, link = fit.newton, link_of(totals)
    channels = totals.schema.modalities[fit.table].channels
    units = frame.deviation(totals.schema.moments[fit.table]).astype("f8")[fit.positions]
    estimates, errors = newton.point / units, np.sqrt(newton.covariance.diagonal()) / units
    reach, tail = Z, ndtr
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


def _notes(fit: Regression, totals: Totals) -> Iterator[str]:
    counts, task = fit.counts, totals.terms.reading.task
    with_events = "" if task == "regression" else f", with {counts.events:.0f} events"
    sites = counted(int(counts.sites), "site")
    yield f"It rests on {counts.rows:.0f} complete rows at {sites}{with_events}."
    if not task:
        yield f"The event is '{_event(totals)}'. For the other class, name that in 'event'."
    if counts.withheld:
        yield (
            f"To hide small cells, those sites withheld {counts.withheld:.0f} more complete rows."
            " Fewer are lost if rare categories are merged, and a 'split' marks all rows as train."
        )
    if counts.odd_sites:
        odd = counted(int(counts.odd_sites), "site")
        yield f"At {odd} a column seems to be in other units. If so, these estimates are wrong."
    if fit.references:
        yield f"The references are {some(fit.references, MOST_TERMS)}."
    if counts.sites < totals.sites:
        parts = totals.by_site(fit.last_step)
        absent = [site for site, part in parts.items() if not part[fit.table, "counts"].any()]
        names = some(absent) if absent else counted(totals.sites - int(counts.sites), "site")
        yield f"It leaves out {names}. {_needs(task)}"
    if counts.patients < counts.rows:
        yield "A patient's several rows count as independent, so the intervals are too narrow."
    rarer = counts.events if task else min(counts.events, counts.rows - counts.events)
    if task != "regression" and rarer < EVENTS_PER_TERM * fit.newton.rank:
        yield f"With under {EVENTS_PER_TERM} events a term, the ratios may be too far from one."
