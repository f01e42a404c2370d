"""The values and the rows that may be summarised. Methods and statistics are given no others."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedsift.common.records import Array
from fedsift.data.checks.outliers import tamed
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.privacy import small_cells
from fedsift.privacy.small_cells import headcounts
from fedsift.schema import tables
from fedsift.values import Reading


class Screened:
    """Samples without the values that are wild, or that too few patients hold."""

    def __init__(self, samples: Samples, private: Collection[str], reading: Reading) -> None:
        self._reading = reading
        self.wild: dict[str, list[str]] = {}
        """The channels in which a wild value was blanked."""
        columns = {}
        for name, column in samples.columns.items():
            if name in private:
                columns[name], wild = tamed(column, samples.labels)
            else:
                # A rare value has no say in which are wild, and losing those can make others rare.
                column, wild = tamed(self._without_rare(column, samples), samples.labels)
                columns[name] = self._without_rare(column, samples)
            if wild:
                self.wild[name] = wild
        self.samples = _in_content_order(replace(samples, columns=columns), private)
        self._targets = self.samples.targets(samples.classes)
        self.held = {name for name, column in columns.items() if column.present.any()}
        self.shareable = {
            name
            for name in self.held - set(private)
            if self.headcount(name) >= reading.fewest(columns[name].kind)
        }
        """The modalities of which anything may leave."""

    def headcount(self, modality: str, rows: Array | None = None) -> int:
        """How many patients have the modality, or stand behind these of its rows."""
        column = self.samples.columns[modality]
        patients = self.samples.patients(column.kind)
        return len(np.unique(patients[column.present if rows is None else rows]))

    @cached_property
    def summarised(self) -> dict[str, Array]:
        """For each modality whose classes may be summarised, the rows that may be."""
        summarised = {}
        for name, column in self.samples.columns.items():
            if name in self.shareable:
                patients, fewest = (
                    self.samples.patients(column.kind),
                    self._reading.fewest(column.kind),
                )
                present = np.flatnonzero(column.present)
                rows = small_cells.eligible(self._targets, present, patients, fewest)
                if len(rows):
                    summarised[name] = rows
        return summarised

    @property
    def unsummarised(self) -> list[str]:
        """The modalities whose classes are all small. Their mean gives no class away."""
        return sorted(self.shareable - set(self.summarised))

    def only(self, modalities: Collection[str]) -> Samples:
        """The samples with as much of these shareable modalities as may be summed."""
        return replace(self.samples, columns={name: self._summable[name] for name in modalities})

    def summarisable(self, modalities: Collection[str]) -> Samples:
        """As much of these modalities as may be summarised by class, and no other sample."""
        samples = self.only([name for name in self.summarised if name in modalities])
        present = samples.present
        return samples if present.all() else samples.take(np.flatnonzero(present), keep_empty=True)

    @cached_property
    def _summable(self) -> dict[str, Column]:
        columns = {}
        for name in self.shareable:
            column = self.samples.columns[name]
            rows = self.summarised.get(name, np.flatnonzero(column.present))
            columns[name] = small_cells.only_rows(column, rows)
            if column.kind == "table":
                values = columns[name].values.copy()
                classes = np.c_[np.ones(len(rows)), self._targets[rows] * (name in self.summarised)]
                values[rows] = small_cells.without_rare_patterns(
                    values[rows], classes, self.samples.units[rows], self._reading.fewest("table")
                )
                columns[name] = replace(column, values=values)
            elif column.kind == "signal" and name in self.summarised and self._reading.is_guarded:
                columns[name] = small_cells.stirred(columns[name], self.samples.kinds)
        return columns

    def _without_rare(self, column: Column, samples: Samples) -> Column:
        patients, fewest = samples.patients(column.kind), self._reading.fewest(column.kind)
        targets = samples.targets(samples.classes)
        column = with_categories_of(column, patients, fewest)
        while column.channels:
            cells = small_cells.too_rare(column, targets, patients, fewest)
            if not cells.any():
                break
            column = with_categories_of(column.without(cells), patients, fewest)
        return column


def _in_content_order(samples: Samples, private: Collection[str]) -> Samples:
    """Private modalities only break ties, so that they steer nothing that leaves."""
    rows = samples.in_content_order(np.arange(len(samples)))
    shared = {name: column for name, column in samples.columns.items() if name not in private}
    if 0 < len(shared) < len(samples.columns):
        rows = replace(samples, columns=shared).in_content_order(rows)
    return samples if (np.diff(rows) > 0).all() else samples.take(rows, keep_empty=True)


def with_categories_of(column: Column, patients: Array, fewest: float) -> Column:
    """A table with only the categories that this many patients have."""
    is_category = np.array([bool(tables.category_of(name)) for name in column.channels], bool)
    if column.kind != "table" or not is_category.any():
        return column
    kept = np.flatnonzero(~is_category | (headcounts(column.values == 1, patients) >= fewest))
    if len(kept) == len(column.channels):
        return column
    return Column("table", column.values[:, kept], [column.channels[index] for index in kept])
