"""Doubts about a site's data that reads well, but may not be what its owner thinks."""

import re
from collections.abc import Iterator
from itertools import compress

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.checks.outliers import bounds
from fedsift.data.columns import Column
from fedsift.data.reading.clocks import are_spreadsheet_dates
from fedsift.data.samples import Problem, Samples
from fedsift.schema import tables

_MISSING_CODE = re.compile(r"0|-1|-?9+|-?[789]{2,}|-9+\.9+")
CELLS_PER_ROW = 400
"""Sets how many rows are looked at: `chunks.CELLS` over this."""


def doubts(samples: Samples) -> Iterator[Problem]:
    rows = chunks.some(np.flatnonzero(samples.labelled), CELLS_PER_ROW)
    for name, column in samples.columns.items():
        if column.kind == "signal" and column.present.any():
            causes = _signal_doubts(name, column)
        elif column.shape().flexible and column.dense:
            causes = _table_doubts(column, rows, samples.kinds[rows])
        else:
            continue
        yield from (Problem.doubting(samples.source, cause) for cause in causes)
    if samples.groups and samples.test is not None:
        trained = {samples.groups[row] for row in samples.train_rows.tolist()} - {""}
        crossing = [row for row in samples.test_rows.tolist() if samples.groups[row] in trained]
        if crossing and len(set(samples.groups)) > 1:
            cause = (
                f"its group is trained on too ({len(crossing)} such test samples). Scores may"
                " flatter."
            )
            yield Problem.doubting(samples.where(crossing[0]), cause)


def _signal_doubts(name: str, column: Column) -> Iterator[str]:
    shape = column.shape()
    length, width = shape.length, len(shape.channels)
    if not shape.named and width >= max(4 * length, 32):
        yield (
            f"'{name}' has {length} time steps of {width} channels, so it looks transposed. A"
            " signal is (time, channels); swap those two axes if they are the other way round."
        )
    if column.dense and shape.named and length >= 8:
        rows = chunks.some(np.flatnonzero(column.present), CELLS_PER_ROW * length)
        signals = column.values[rows]
        constant_within = (np.ptp(signals, axis=1) == 0).all(axis=0)
        varies_between = np.ptp(signals[:, 0], axis=0) > 0
        for channel in compress(column.channels, constant_within & varies_between):
            yield (
                f"column '{channel}' changes between samples but never within one, as a subject's"
                f" or an activity's number would. Set ignore={channel}, or group-column={channel}."
            )


def _table_doubts(column: Column, rows: Array, labels: Array) -> Iterator[str]:
    """`labels` has a number for the label of each of `rows`."""
    for name, positions in tables.by_column(column.channels).items():
        values = column.values[:, positions[0]]
        numeric = [column.channels[position] for position in positions] == [name]
        if numeric and len(np.unique(values[:1000])) >= 10 and are_spreadsheet_dates(values):
            yield f"column '{name}' may hold a spreadsheet's dates, and is input. See 'ignore'."
        cells = column.values[rows[:, None], positions]
        category_numbers = np.arange(1, 1 + len(positions))
        if _gives_label_away(cells[:, 0] if numeric else cells @ category_numbers, labels):
            yield (
                f"column '{name}' gives the label away. If it is not known before the label is, set"
                f" ignore={name}."
            )
        if not numeric:
            continue
        some_rows = chunks.some(np.arange(len(values)), 20)
        if code := _missing_code(values[some_rows]):
            yield (
                f"in column '{name}', {code} lies apart from all other values. If it means missing,"
                f" set missing={name}:{code}."
            )


def _gives_label_away(values: Array, labels: Array) -> bool:
    """Whether a column's value, its being filled, or a few thresholds tell nearly every label."""
    count = len(labels)
    if count < 20 or np.bincount(labels).max() > 0.95 * count:
        return False
    levels = np.unique(values, return_inverse=True)[1]
    few_levels = levels.max() < count / 5
    missing = np.isnan(values)
    if few_levels and _tells_labels(levels, labels):
        return True
    if _tells_labels(missing.astype(int), labels):
        return True
    if few_levels or missing.any():
        return False
    tie_breaker = np.arange(count) * 7919 % 101  # shuffled, since the rows may be sorted by label
    order = np.lexsort((tie_breaker, values))
    thresholds = np.flatnonzero(np.diff(labels[order]))
    if len(thresholds) >= len(set(labels.tolist())) + count // 500:
        return False
    # In a small sample a good measurement parts the classes by chance, but leaves no wide gap.
    gaps = np.diff(values[order])
    return bool(count >= 200 or gaps[thresholds].sum() > 0.5 * gaps.sum())


def _tells_labels(keys: Array, labels: Array) -> bool:
    """Whether 99 % of the rows have the commonest label of their key."""
    pairs, counts = np.unique(np.c_[keys, labels], axis=0, return_counts=True)
    key_starts = np.unique(pairs[:, 0], return_index=True)[1]
    return bool(np.maximum.reduceat(counts, key_starts).sum() >= 0.99 * len(labels))


def _missing_code(values: Array) -> str:
    """A usual code for missing at either end of the values, beyond a gap as wide as their IQR."""
    known = values[~np.isnan(values)]
    levels, counts = np.unique(known, return_counts=True)
    if len(levels) < 10:
        return ""
    for end, neighbour in ((0, 1), (-1, -2)):
        code = f"{levels[end]:g}"
        if not _MISSING_CODE.fullmatch(code):
            continue
        lower_bounds, _ = bounds(values[:, None])
        if np.isfinite(lower_bounds[0]):  # it has wild values, which are reported as such
            return ""
        low, high = np.quantile(known[known != levels[end]], [0.25, 0.75])
        widths = 1 if counts[end] > 2 else 3
        gap = abs(levels[neighbour] - levels[end])
        if gap > widths * (high - low) and gap > 3 * np.median(np.diff(levels)):
            return code
    return ""
