"""Finding what too few patients stand behind: a class, a value, or a pattern of values.

`patients` has a number for each row, which is equal where the rows are one patient's.
"""

import hashlib
import math
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.linalg import helmert

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.data.checks.outcomes import are_wild
from fedsift.data.columns import Column, resample
from fedsift.data.samples import Samples
from fedsift.values import Reading
from fedsift.values.reading import USUAL_PATIENTS

VALUES_PER_NUMBER = 3
"""A table's rows must hold this many values for each number that is sent of them."""
_EMBEDDING = 256
"""The numbers in a signal's mean. Its wide features were not found to help in solving for it."""
FEW_VALUES = 3
"""A column with no more than this many is a flag or a category, and not a measurement."""
ALONE = 0.9
"""The leverage from which a row counts as singled out."""


def headcounts(members: Array, patients: Array) -> Array:
    """How many patients have a row in each set. `members` is (rows, sets), or one set's (rows,)."""
    rows = len(patients)
    if len(np.unique(patients)) == rows:
        return np.asarray(members.sum(axis=0))
    by_patient = sparse.csr_array((np.ones(rows, "f4"), (patients, np.arange(rows))))
    return np.asarray(np.count_nonzero(by_patient @ members, axis=0))


def sides(targets: Array) -> Array:
    """(rows, sets): every set of rows whose mean a summary by class gives away.

    With several labels, those are also the rows that lack one, and those that lack all.
    """
    if (targets.sum(axis=1) == 1).all():
        return targets
    return np.c_[targets, ~targets, ~targets.any(axis=1)]


def eligible(targets: Array, rows: Array, patients: Array, fewest: int) -> Array:
    """The rows whose classes all have `fewest` patients among the rows returned.

    Means over all rows would give a small class away: the total, less the large classes.
    """
    classes = sides(targets)
    while True:
        small = headcounts(classes[rows], patients[rows]) < fewest
        kept = rows[~classes[rows][:, small].any(axis=1)]
        if len(kept) == len(rows):
            return rows
        rows = kept


def too_rare(column: Column, targets: Array, patients: Array, fewest: int) -> Array:
    """(rows, channels): the values that a mean over a class, or over all, would give away.

    Those are a channel's values in any such set of rows in which some patients lack it, and fewer
    than `fewest` have it.
    """
    known, cells = column.known, np.zeros_like(column.known)
    if known[column.present].all():
        return cells
    present = np.flatnonzero(column.present)
    classes = np.c_[sides(targets), column.present]
    for rows in (present, eligible(targets, present, patients, fewest)):
        for is_member in classes[rows].T:
            members = rows[is_member]
            needed = min(fewest, len(np.unique(patients[members])))
            cells[members] |= headcounts(known[members], patients[members]) < needed
    return cells & known


def has_few_values(values: Array) -> Array:
    """For each column of a table, whether it is a flag or a category."""
    steps = np.diff(np.sort(values, axis=0), axis=0)
    return np.asarray((steps > 0).sum(axis=0) < FEW_VALUES)


def without_rare_patterns(values: Array, classes: Array, patients: Array, fewest: int) -> Array:
    """A table's values, with the usual ones in place of those that set a few patients apart.

    A column in which only a few differ from the rest would give their rows away in its products
    with the other columns. So would a sum of columns and `classes` that is zero but in one row,
    which then has a leverage of one. Only flags and categories cancel so.
    """
    if fewest == 1 or not len(values):
        return values
    is_known = ~np.isnan(values)
    middles = (is_known.sum(axis=0) - 1).clip(0) // 2
    usual = np.nan_to_num(np.take_along_axis(np.sort(values, axis=0), middles[None], axis=0)[0])
    is_usual = headcounts(values == usual, patients) >= fewest
    is_flag = is_usual & has_few_values(values)

    departures = np.where(is_known, values - usual, 0)
    while True:
        departures[:, is_usual & (headcounts(departures != 0, patients) < fewest)] = 0
        flags = departures[:, is_flag & departures.any(axis=0)]
        stand_out = flags.any(axis=1)
        if stand_out.any():
            stand_out &= _leverages(np.c_[flags, classes], patients) > ALONE
        if not stand_out.any():
            return np.where(is_known & (departures == 0), usual, values)
        departures[np.ix_(stand_out, is_flag)] = 0


def _leverages(patterns: Array, patients: Array) -> Array:
    """Each row's. A patient's rows share a weight of one."""
    weights = 1 / np.bincount(patients)[patients]
    patterns = patterns / np.sqrt((patterns**2).sum(axis=0, dtype="f8") + 1e-30)
    inverse = np.linalg.pinv((patterns.T * weights) @ patterns, 1e-10, hermitian=True)
    return np.asarray((patterns @ inverse * patterns).sum(axis=1))


def with_usual_outcomes(samples: Samples, fewest: int) -> Array:
    """The rows but those whose outcome is wild, or is one of a few that differ from all the rest.

    A sum that is weighted by errors would be little more than those rows.
    """
    outcomes = samples.outcomes
    if outcomes is None or not len(samples):
        return np.arange(len(samples))
    is_kept = ~are_wild(outcomes)
    differs = is_kept & (outcomes != np.median(outcomes))
    if headcounts(differs, samples.units) < fewest:
        is_kept &= ~differs
    return np.flatnonzero(is_kept)


def only_rows(column: Column, rows: Array) -> Column:
    """The column as if no other row had the modality."""
    if len(rows) == column.present.sum():
        return column
    values = np.full_like(column.values, np.nan if column.dense else None)
    values[rows] = column.values[rows]
    return replace(column, values=values)


def without_lone_patients(samples: Samples, reading: Reading) -> Samples:
    """Training samples without their tables' classes of one or two patients.

    A model holds its class means, so it would hold those patients' rows.
    """
    fewest, columns = min(reading.min_class_size, USUAL_PATIENTS), dict(samples.columns)
    for name, column in samples.columns.items():
        if column.kind == "table":
            targets, present = samples.targets(samples.classes), np.flatnonzero(column.present)
            columns[name] = only_rows(column, eligible(targets, present, samples.units, fewest))
    if all(columns[name] is column for name, column in samples.columns.items()):
        return samples
    kept = replace(samples, columns=columns)
    return kept.take(np.flatnonzero(kept.present), keep_empty=True)


def fewest_windows(column: Column) -> int:
    """How many of a signal's windows hold values enough to stand behind one mean embedding."""
    shape = column.shape()
    return math.ceil(VALUES_PER_NUMBER * _EMBEDDING / max(shape.length * len(shape.channels), 1))


def stirred(column: Column, kinds: Array) -> Column:
    """A signal with made-up windows in place of those of each small class.

    The sums of a few short windows can be solved for them. After this they can be solved only for
    others with the same mean and covariance. The windows are the seed, so nobody can undo it.
    """
    sizes = np.bincount(kinds[column.present])
    small = np.flatnonzero((sizes > 0) & (sizes < fewest_windows(column)))
    if not len(small):
        return column
    values = column.values.copy()
    for kind in small:
        rows = np.flatnonzero((kinds == kind) & column.present)
        length = int(np.median([len(window) for window in values[rows]]))
        windows = np.array([resample(window, length) for window in values[rows]])
        rng = generator(0, hashlib.sha256(windows.tobytes()).hexdigest())
        for row, window in zip(rows, rotated(windows, rng).astype("f4"), strict=True):
            values[row] = window
    return replace(column, values=values)


def rotated(windows: Array, rng: np.random.Generator) -> Array:
    """As many windows, with the same mean and covariance."""
    basis = helmert(len(windows))
    rotation = np.linalg.qr(rng.normal(size=(len(basis), len(basis)))).Q
    mixing = basis.T @ (rotation * rng.choice([-1, 1], len(basis))) @ basis + 1 / len(windows)
    return np.tensordot(mixing, windows, axes=1)
