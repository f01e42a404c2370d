"""Doubts about a site's data that reads well, but may not be what its owner thinks."""

import re
from collections.abc import Iterator
from itertools import compress

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.checks.outliers import bounds
from fedsift.data.columns import Column
from fedsift.data.formats.times import are_spreadsheet_dates
from fedsift.data.samples import Problem, Samples
from fedsift.schema import tables

_MISSING_CODE = re.compile(r"0|-1|-?9+|-?[789]{2,}|-9+\.9+")
CELLS_PER_ROW = 400
"""Sets how many rows are looked at: `chunks.CELLS` over this."""


def doubts(samples: Samples) -> Iterator[Problem]:
    for name, column in samples.columns.items():
        if column.kind == "signal" and column.present.any():
            causes = _signal_doubts(name, column)
        elif column.shape().flexible and column.dense:
            causes = _table_doubts(column)
        else:
            continue
        yield from (Problem.doubting(samples.source, cause) for cause in causes)


def _signal_doubts(name: str, column: Column) -> Iterator[str]:
    shape = column.shape()
    length, width = shape.length, len(shape.channels)
    if not shape.named and width >= max(4 * length, 32):
        yield (
            f"'{name}' has {length} time steps of {width} channels, so it looks transposed. A"
            " signal is (time, channels); swap those two axes if they are the other way round."
        )
    elif not shape.named and length == width >= 16:
        yield f"'{name}' is read as a signal. If it holds pictures, give it a last axis of 1."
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


def _table_doubts(column: Column) -> Iterator[str]:
    for name, positions in tables.by_column(column.channels).items():
        values = column.values[:, positions[0]]
        numeric = [column.channels[position] for position in positions] == [name]
        if numeric and len(np.unique(values[:1000])) >= 10 and are_spreadsheet_dates(values):
            yield f"column '{name}' may hold a spreadsheet's dates, and is input. See 'ignore'."
        if not numeric:
            continue
        some_rows = chunks.some(np.arange(len(values)), 20)
        if code := _missing_code(values[some_rows]):
            yield (
                f"in column '{name}', {code} lies apart from all other values. If it means missing,"
                f" set missing={name}:{code}."
            )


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
