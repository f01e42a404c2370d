"""Kaplan and Meier's curve on a coarse grid, from counts that hide small cells.

A table is (2, intervals): the events in each interval, and those who were last seen nearest to its
end. Tables add up over sites.
"""

import math

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.intervals import Z

INTERVALS = 12


def grid(mean: float, deviation: float) -> Array:
    """Round times from zero on, up to about where follow-up with these moments ends."""
    end = mean + 2.5 * deviation or 1.0
    unit = 10.0 ** math.floor(math.log10(end / INTERVALS))
    step = next(
        unit * factor for factor in (1, 2, 2.5, 5, 10) if unit * factor * INTERVALS >= 0.75 * end
    )
    return step * np.arange(math.ceil(end / step) + 1)


def table(truth: Array, weights: Array, times: Array, patients: Array, fewest: int) -> Array:
    """The rows' `weights`, summed by how and when they leave.

    It ends at the last time that `fewest` patients reach, and no cell has fewer.
    """
    durations, happened = truth[:, 0], truth[:, 1] > 0
    sums = np.zeros((2, len(times) - 1))
    reached = sum(len(np.unique(patients[durations >= time])) >= fewest for time in times[1:])
    if not reached:
        return sums
    happened = happened & (durations <= times[reached])
    of_events = (np.searchsorted(times, durations) - 1).clip(0)
    of_others = np.floor(durations / times[1] + 0.5).clip(max=reached).astype(int) - 1
    intervals = np.where(happened, of_events, of_others)
    for side, is_counted in zip(sums, (happened, ~happened & (intervals >= 0)), strict=True):
        side[:reached] = _coarsened(
            intervals[is_counted], weights[is_counted], patients[is_counted], reached, fewest
        )
    return sums


def _coarsened(intervals: Array, weights: Array, patients: Array, count: int, fewest: int) -> Array:
    """Small cells in a row are spread evenly once they are large together, or join a large one."""
    exact, sums = np.bincount(intervals, weights, count), np.zeros(count)
    first, block = 0, slice(0, count)
    for last in range(count):
        if len(np.unique(patients[intervals == last])) >= fewest:
            block = slice(last, last + 1)
        elif len(np.unique(patients[(intervals >= first) & (intervals <= last)])) >= fewest:
            block = slice(first, last + 1)
        else:
            continue
        sums[block] = exact[first : last + 1].sum() / len(sums[block])
        first = last + 1
    sums[block] += exact[first:].sum() / len(sums[block])
    return sums


def at_risk(table: Array) -> Array:
    """At the start of each interval."""
    return np.asarray(table.sum(axis=0)[::-1].cumsum()[::-1])


def kaplan_meier(counts: Array, times: Array) -> list[list[float]]:
    """Rows of the time, the number at risk before it, survival, and its log-log interval."""
    risked = at_risk(counts)
    followed = np.flatnonzero(risked > 0.5)
    happened, risked = counts[0, followed], risked[followed]
    survival = np.cumprod(1 - happened / risked).clip(0, 1)
    greenwood = np.cumsum(happened / risked / np.maximum(risked - happened, 1e-9))
    reach = Z * np.sqrt(greenwood) / np.maximum(-np.log(survival.clip(1e-9)), 1e-9)
    low, high = (survival ** np.exp(sign * reach.clip(max=50)) for sign in (1, -1))
    rows = np.c_[times[followed + 1], risked.round(), survival, low, high]
    return [[float(f"{value:.6g}") for value in row] for row in rows]
