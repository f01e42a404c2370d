"""The values and the rows that may be summarised. Methods and recipes are given no others."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.data.checks.outliers import tamed
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.data.splits import kinds_of
from fedsift.schema import tables
from fedsift.values import Schema

SOLVABLE = 10
"""With fewer rows than this, a class's sums may determine them. So they may if its rows hold fewer
than twice as many numbers as the frame's space has."""


class Screened:
    """Samples without the values that are wild, or that too few of them hold."""

    def __init__(self, samples: Samples, private: Collection[str], min_class_size: int) -> None:
        self._targets = samples.targets(samples.classes)
        self._min_class_size = min_class_size
        self.wild: dict[str, list[str]] = {}
        """The channels in which a wild value was blanked."""
        columns = {}
        for name, column in samples.columns.items():
            if name in private:
                columns[name], wild = tamed(column, samples.labels)
            else:
                # A rare value has no say in which are wild, and losing those can make others rare.
                column, wild = tamed(self._without_rare(column), samples.labels)
                columns[name] = self._without_rare(column)
            if wild:
                self.wild[name] = wild
        self.samples = _in_content_order(replace(samples, columns=columns), private)
        self._targets = self.samples.targets(samples.classes)
        self.held = {name for name, column in columns.items() if column.present.any()}
        self.shareable = {
            name
            for name in self.held
            if name not in private and columns[name].present.sum() >= min_class_size
        }
        """The modalities of which anything may leave."""

    @cached_property
    def summarised(self) -> dict[str, Array]:
        """For each modality whose classes may be summarised, the rows that may be."""
        summarised = {}
        for name, column in self.samples.columns.items():
            if name in self.shareable:
                rows = eligible(self._targets, np.flatnonzero(column.present), self._min_class_size)
                if len(rows):
                    summarised[name] = rows
        return summarised

    @cached_property
    def unsummarised(self) -> dict[str, Array]:
        """The rows of modalities whose classes are all small. Their mean gives no class away."""
        names = sorted(self.shareable - set(self.summarised))
        return {name: np.flatnonzero(self.samples.columns[name].present) for name in names}

    def only(self, rows: Mapping[str, Array]) -> Samples:
        """The samples with only these modalities, each of which only these rows have."""
        columns = {name: _only_rows(self.samples.columns[name], rows[name]) for name in rows}
        return replace(self.samples, columns=columns)

    def summarisable(self, modalities: Collection[str]) -> Samples:
        """As much of these modalities as may be summarised by class, and no other sample."""
        samples = self.only(
            {name: rows for name, rows in self.summarised.items() if name in modalities}
        )
        present = samples.present
        return samples if present.all() else samples.take(np.flatnonzero(present), keep_empty=True)

    def stirred(self, modalities: Collection[str], schema: Schema) -> Samples:
        """The same, with the rows of each small class of a framed table mixed among themselves.

        A table's sums are more numbers than a few rows hold, and can be solved for those rows.
        After this they can be solved only for rows that nobody has.
        """
        samples = self.summarisable(modalities)
        if self._min_class_size == 1:
            return samples
        columns = dict(samples.columns)
        targets = samples.targets(self.samples.classes)
        for name, column in samples.columns.items():
            shape = schema.modalities[name]
            if column.kind == "table" and shape.frame_width:
                rows, means = np.flatnonzero(column.present), schema.moments[name].mean
                fewest = max(SOLVABLE, 2 * shape.frame_width / shape.width)
                columns[name] = _stirred(column.aligned(shape), rows, targets, means, fewest)
        return replace(samples, columns=columns)

    def _without_rare(self, column: Column) -> Column:
        column = with_categories_of(column, self._min_class_size)
        while column.channels:
            cells = too_rare(column, self._targets, self._min_class_size)
            if not cells.any():
                break
            column = with_categories_of(column.without(cells), self._min_class_size)
        return column


def _in_content_order(samples: Samples, private: Collection[str]) -> Samples:
    """Private modalities only break ties, so that they steer nothing that leaves."""
    rows = samples.in_content_order(np.arange(len(samples)))
    shared = {name: column for name, column in samples.columns.items() if name not in private}
    if 0 < len(shared) < len(samples.columns):
        rows = replace(samples, columns=shared).in_content_order(rows)
    return samples if (np.diff(rows) > 0).all() else samples.take(rows, keep_empty=True)


def eligible(targets: Array, rows: Array, fewest: int) -> Array:
    """The rows whose classes all have `fewest` samples among the rows returned.

    Means over all samples would give a small class away: the total, less the large classes. For
    the same reason, the samples that lack a label, or all labels, count as a class too.
    """
    classes = _classes(targets)
    while True:
        small = classes[rows].sum(axis=0) < fewest
        kept = rows[~classes[rows][:, small].any(axis=1)]
        if len(kept) == len(rows):
            return rows
        rows = kept


def with_categories_of(column: Column, fewest: float) -> Column:
    """A table with only the categories that this many of its samples have."""
    if column.kind != "table":
        return column
    kept = [
        index
        for index, channel in enumerate(column.channels)
        if not tables.category_of(channel)
        or np.count_nonzero(column.values[:, index] == 1) >= fewest
    ]
    if len(kept) == len(column.channels):
        return column
    return Column("table", column.values[:, kept], [column.channels[index] for index in kept])


def too_rare(column: Column, targets: Array, fewest: int) -> Array:
    """(samples, channels): the values that a mean over a class, or over all, would give away.

    Those are a channel's values in any such set of samples in which some lack it and fewer than
    `fewest` have it.
    """
    known = column.known
    if known[column.present].all():
        return np.zeros_like(known)
    summarised = np.zeros(len(known), bool)
    summarised[eligible(targets, np.flatnonzero(column.present), fewest)] = True
    classes = sparse.csr_array(np.c_[_classes(targets), column.present])
    sets = sparse.hstack([classes * rows[:, None] for rows in (column.present, summarised)], "csr")
    sets = sets.astype("i4")
    rare = sets.T @ known < np.minimum(fewest, sets.sum(axis=0))[:, None]
    return known & (sets @ rare > 0)


def _classes(targets: Array) -> Array:
    """(samples, sets): every set of samples whose mean a summary gives away."""
    if (targets.sum(axis=1) == 1).all():
        return targets
    return np.c_[targets, ~targets, ~targets.any(axis=1)]


def _only_rows(column: Column, rows: Array) -> Column:
    if len(rows) == column.present.sum():
        return column
    values = np.full_like(column.values, np.nan if column.dense else None)
    values[rows] = column.values[rows]
    return replace(column, values=values)


def _stirred(table: Column, rows: Array, targets: Array, means: Array, fewest: float) -> Column:
    values = table.values.copy()
    kinds = kinds_of(targets[rows])
    for kind in np.unique(kinds):
        members = rows[kinds == kind]
        if len(members) < fewest:
            filled = np.where(np.isnan(values[members]), means, values[members])
            values[members] = _stir(filled)
    return replace(table, values=values)


def _stir(rows: Array) -> Array:
    """Other rows with the same mean and covariance, by a rotation that is seeded by the rows."""
    mean = rows.mean(axis=0, dtype="f8")
    _, lengths, directions = np.linalg.svd(rows - mean, full_matrices=False)
    rank = min(len(rows) - 1, len(lengths))
    rng = generator(0, hashlib.sha256(rows.tobytes()).hexdigest())
    draws = rng.normal(size=(len(rows), rank))
    rotation = np.linalg.qr(draws - draws.mean(axis=0)).Q
    return mean + rotation * lengths[:rank] @ directions[:rank]
