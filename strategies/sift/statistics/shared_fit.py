"""For regression and survival: how the shared model meets the sites' training samples.

That gives its intervals, or its baseline hazard. Survival's counts also give Kaplan-Meier curves.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsift.common.records import Array
from fedsift.maths import life_table
from fedsift.models.inputs import Inputs
from fedsift.models.stack import NORMAL_REACH, Hazard, Interval
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.scores.subgroups import memberships, subgroups_of
from strategies.outcomes import scale_of
from strategies.sift import config
from strategies.sift.estimators.additive import Fitted
from strategies.sift.statistics import additive
from strategies.statistic import Phase, SiteData, Statistic, Totals


class Errors(Statistic):
    name = "errors"
    about = "the shared model's errors: their mean, their variance, and their slope on its score"
    phase = Phase.REFINING

    def fields(self, totals: Totals) -> dict[Key, Field]:
        return {("", "errors"): Field((7,), 56, 2.0**-20)}

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        inputs, scale = site.inputs(totals.schema), scale_of(totals)
        if not len(site.samples):
            return {}
        numbers = (inputs.samples.truth[:, 0] - scale.mean) / (scale.deviation or 1)
        scores = _shared_scores(inputs, additive.fitted(totals))
        errors, centred = numbers - scores, scores - scores.mean()
        count, total, spread = len(errors), errors.sum(), centred @ centred
        of_slope = (centred @ errors) ** 2 / max(spread, 1e-9)
        sums = [1, count, total, total**2 / count, errors @ errors, spread, of_slope]
        return {("", "errors"): np.array(sums)}


class FollowUp(Statistic):
    name = "follow-up"
    about = "events and ends of follow-up on a coarse grid, counted and weighted by risk"
    phase = Phase.REFINING
    by_site = True

    def fields(self, totals: Totals) -> dict[Key, Field]:
        shape = 2, len(_grid(totals)) - 1
        groups = len(subgroups_of(totals.schema, totals.terms.subgroups))
        return {
            ("", "counts"): Field((1 + groups, *shape), 40, 2.0**-8),
            ("", "risks"): Field(shape, 56, 2.0**-16),
        }

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        if not len(site.samples):
            return {}
        inputs, times = site.inputs(totals.schema), _grid(totals)
        truth, patients = inputs.samples.truth, inputs.samples.units
        fewest, ones = inputs.reading.fewest("table"), np.ones(len(truth))
        groups = subgroups_of(totals.schema, totals.terms.subgroups)
        members = np.c_[ones > 0, memberships(groups, inputs.values, patients, 2 * fewest)]
        counts = [
            life_table.table(truth[rows], ones[rows], times, patients[rows], fewest)
            for rows in members.T
        ]
        risks = np.exp(_shared_scores(inputs, additive.fitted(totals)).clip(max=10))
        weighted = life_table.table(truth, risks, times, patients, fewest)
        tables = np.array(counts)
        room = min(site.rooms[name].left for name in site.samples.columns)
        if np.count_nonzero(tables) + np.count_nonzero(weighted) > room:
            tables[1:] = 0  # the baseline hazard comes before the subgroups' curves
        return {("", "counts"): tables, ("", "risks"): weighted}

    def report(self, totals: Totals) -> dict[str, Any]:
        times = _grid(totals)
        overall, *by_group = totals[self.name]["", "counts"]
        groups = subgroups_of(totals.schema, totals.terms.subgroups)
        curves = {
            "all": life_table.kaplan_meier(overall, times),
            "sites": {
                site: life_table.kaplan_meier(part["", "counts"][0], times)
                for site, part in totals.by_site(self.name).items()
            },
            "subgroups": [
                {
                    "column": group.column,
                    "level": group.level,
                    "curve": life_table.kaplan_meier(counts, times),
                }
                for group, counts in zip(groups, by_group, strict=True)
            ],
        }
        return {"kaplan_meier": curves}


def shared_fusion(totals: Totals, arrays: Mapping[str, Arrays]) -> Interval | Hazard | None:
    """From `arrays`, the totals with or without one site. None if no site has added to them.

    It has no weights yet, since those are for a model's own branches.
    """
    if totals.terms.reading.task == "survival":
        return _hazard(arrays[FollowUp.name], _grid(totals))
    sums = arrays[Errors.name]["", "errors"].tolist()
    sites, rows, total, of_means, squares, spread, of_slopes = sums
    if rows < 1.5:
        return None
    # The analysis of variance, with sites as a random effect.
    within = max((squares - of_means) / max(rows - sites, 1), config.LEAST_DISPERSION)
    between = (of_means - total**2 / rows - (sites - 1) * within) / (rows - rows / max(sites, 2))
    between = max(between, config.LEAST_SITE_VARIANCE * within)
    reach, scale = NORMAL_REACH * (within + between) ** 0.5, scale_of(totals)
    return Interval(
        weights=np.zeros(0),
        bias=total / rows,
        mean=scale.mean,
        deviation=scale.deviation or 1.0,
        below=reach,
        above=reach,
        site_variance=between,
        slope_variance=max(of_slopes - sites * within, 0) / max(spread, 1e-3),
    )


def _hazard(total: Arrays, times: Array) -> Hazard | None:
    """Breslow's estimate, with an event taken to be at risk for half its interval."""
    counts, risks = total["", "counts"][0], total["", "risks"]
    followed = int((life_table.at_risk(counts) > 0.5).sum())
    if not counts[0].sum() > 0.5:
        return None
    exposure = (life_table.at_risk(risks) - risks[0] / 2)[:followed]
    steps = counts[0, :followed].clip(0) / exposure.clip(1e-9)
    steps = np.r_[0, steps, steps[-1]]  # follow-up ends somewhere in the next interval
    return Hazard(
        weights=np.zeros(0), times=times[1] * np.arange(len(steps)), hazards=steps.cumsum()
    )


def _grid(totals: Totals) -> Array:
    scale = scale_of(totals)
    return life_table.grid(scale.mean, scale.deviation)


def _shared_scores(inputs: Inputs, fits: Mapping[str, Fitted]) -> Array:
    """The mean over the modalities that each sample has."""
    rows = np.arange(len(inputs.samples))
    total, count = np.zeros(len(rows)), np.zeros(len(rows))
    for name in sorted(inputs.samples.columns.keys() & fits.keys()):
        total += inputs.present(name) * fits[name].model.chain.logits(inputs, rows)[:, 0]
        count += inputs.present(name)
    return total / np.maximum(count, 1)
