"""A table's complete rows, for a regression that must have every value as it was recorded.

Screening blanks a rare value, which would bend a coefficient. Here its row is left out instead. The
rows that are left out must not be few either, or two sums would differ by just those.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.data.checks.outliers import tamed
from fedsift.data.samples import Samples
from fedsift.privacy import small_cells
from fedsift.privacy.small_cells import headcounts


class CompleteCases(NamedTuple):
    samples: Samples
    withheld: int
    """The complete rows that are left out."""


def complete_cases(samples: Samples, fewest: int) -> CompleteCases:
    """Of the site's one table: the rows that are trained on, and those that chance has held out.

    Each side is screened by itself, since other sums are of the training rows alone. A side that
    would lose a whole class is left out, since its other rows would bend the estimates.
    """
    tables = {name: column for name, column in samples.columns.items() if column.kind == "table"}
    samples = replace(samples, columns=tables)
    sides = [samples.train_rows, samples.test_rows] if samples.is_drawn else [samples.train_rows]
    kept, count = [np.arange(0)], 0
    for name, rows in product(tables, filter(len, sides)):
        side = samples.take(rows, keep_empty=True)
        count += int(side.columns[name].known.all(axis=1).sum())
        chosen = complete_rows(side, name, fewest)
        if side.take(chosen).classes == side.classes:
            kept.append(rows[chosen])
    rows = samples.in_content_order(np.concatenate(kept))
    return CompleteCases(samples.take(rows, keep_empty=True), count - len(rows))


def complete_rows(samples: Samples, modality: str, fewest: int) -> Array:
    values = tamed(samples.columns[modality], samples.labels)[0].values
    targets, patients = samples.targets(samples.classes), samples.units
    rows = np.flatnonzero(~np.isnan(values).any(axis=1))
    rows = np.intersect1d(rows, small_cells.with_usual_outcomes(samples, fewest))
    count = None
    while len(rows) and count != (count := len(rows)):
        classes = np.c_[np.ones(len(rows)), targets[rows]]
        usual = small_cells.without_rare_patterns(values[rows], classes, patients[rows], fewest)
        rows = rows[(usual == values[rows]).all(axis=1)]
        rows = _leaving_enough_out(samples, rows, fewest)
        rows = small_cells.eligible(targets, rows, patients, fewest)
    return rows


def _leaving_enough_out(samples: Samples, rows: Array, fewest: int) -> Array:
    """Of a class that lacks only a few patients, leave out some more, chosen by their hashes."""
    patients = samples.units
    is_left_out = ~np.isin(np.arange(len(samples)), rows)
    for is_member in samples.targets(samples.classes).T:
        lacking = int(headcounts(is_member & is_left_out, patients))
        if 0 < lacking < fewest:
            is_whole = ~np.isin(patients, patients[is_member & is_left_out])
            candidates = samples.in_content_order(np.flatnonzero(is_member & is_whole))
            chosen = [*dict.fromkeys(patients[candidates].tolist())][: fewest - lacking]
            is_left_out |= is_member & np.isin(patients, chosen)
    return np.flatnonzero(~is_left_out)
