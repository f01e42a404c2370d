"""One site's samples in memory, and what was found wrong with them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.records import Array
from fedsift.data.columns import Column
from fedsift.data.numbering import jointly_numbered, numbered
from fedsift.values import Kind, ReadingPlan, Shape

Labels = tuple[str, ...]
SHARED_PATIENTS = "shared-patients"
"""What `accept` names if a patient may be on both sides of the split."""
VALUE, CENSORED, EVENT = "value", "censored", "event"
"""The one class of a regression's samples, and the two of survival."""
NORMAL, ANOMALY = "normal", "anomaly"
_PER_SAMPLE = ("ids", "labels", "places", "test", "groups", "spans", "times", "hidden", "outcomes")


@dataclass(frozen=True)
class Problem:
    """A finding about data. A `fatal` one stops a run, a `doubt` warns, and others are notes.

    One that is both stops a run until a setting settles it.
    """

    where: str
    cause: str
    fatal: bool = True
    doubt: bool = False
    rows: tuple[int, ...] | None = None
    """The samples that it spoils, if the others are sound. Empty if those are already left out."""

    @classmethod
    def doubting(cls, where: str, cause: str) -> "Problem":
        return cls(where, cause, fatal=False, doubt=True)

    @classmethod
    def unless(cls, is_meant: bool, where: str, cause: str, key: str) -> "Problem":
        """A doubt that can make a score false. It stops a run, until `accept` names its key."""
        if is_meant:
            return cls(where, f"{cause.partition('. ')[0].rstrip('.')}.", fatal=False)
        return cls(where, f"{cause} If it is meant, set accept={key}.", doubt=True)

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause


@dataclass(frozen=True)
class Samples:
    """A site's samples: their labels and split, and a `Column` for each modality."""

    source: str
    ids: Sequence[str]
    """What `predict` calls each sample."""
    labels: list[Labels]
    columns: dict[str, Column]
    places: Sequence[str] | None = None
    """File and row of each sample, where the id does not say."""
    test: Array | None = None
    is_drawn: bool = False
    """Chance has chosen the test samples, and may choose others once the data changes."""
    groups: list[str] | None = None
    spans: Array | None = None
    """Start and end of each sample on one clock, for windows of a recording."""
    times: Array | None = None
    """For a model: the times of each window's first and last row, or else those rows' numbers."""
    multi_label: bool = False
    hidden: Array | None = None
    """Samples whose labels an experiment took away. Under `multi_label` nothing else shows it."""
    outcomes: Array | None = None
    """The number to predict, or the time to the event or to censoring. NaN without a label."""
    for_anomalies: bool = False
    """Every label is `NORMAL` or `ANOMALY`, and only normal samples may be trained on."""
    problems: list[Problem] = field(default_factory=list)
    plan: ReadingPlan = field(default_factory=ReadingPlan)

    @classmethod
    def joined(cls, source: str, parts: Mapping[str, "Samples"]) -> "Samples":
        """The samples of several files, by name. The first has every modality and channel."""
        first, *_ = every = list(parts.values())
        sizes = [len(part) for part in every]
        columns = {
            name: column.followed_by([part.columns.get(name) for part in every[1:]], sizes[1:])
            for name, column in first.columns.items()
        }
        groups = [group for part in every for group in part.groups or [""] * len(part)]
        tests = [part.test for part in every if part.test is not None]
        outcomes = [part.outcomes for part in every if part.outcomes is not None]
        return cls(
            source=source,
            ids=[f"{name}:{own}" for name, part in parts.items() for own in part.ids],
            places=[part.where(row) for part in every for row in range(len(part))],
            labels=[labels for part in every for labels in part.labels],
            columns=columns,
            test=np.concatenate(tests) if len(tests) == len(every) else None,
            groups=groups if any(groups) else None,
            multi_label=any(part.multi_label for part in every),
            outcomes=np.concatenate(outcomes) if len(outcomes) == len(every) else None,
            problems=[problem for part in every for problem in part.problems],
            plan=first.plan,
        )

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def classes(self) -> list[str]:
        return sorted({label for labels in set(self.labels) for label in labels})

    @cached_property
    def kinds(self) -> Array:
        """A number for each sample, equal where their labels are."""
        return numbered(self.labels)

    @cached_property
    def labelled(self) -> Array:
        """(n,): whether a sample has a label. Under `multi_label`, an empty set is one too."""
        known = np.fromiter(map(bool, self.labels), bool, len(self)) | self.multi_label
        return known if self.hidden is None else known & ~self.hidden

    @property
    def present(self) -> Array:
        """(n,): whether a sample has any modality."""
        present = np.zeros(len(self), bool)
        for column in self.columns.values():
            present |= column.present
        return present

    @property
    def only_text_and_tables(self) -> bool:
        """If so, two samples may well be equal by chance."""
        return all(column.kind in ("text", "table") for column in self.columns.values())

    @property
    def train_rows(self) -> Array:
        """The rows that have a label and are not held out for testing."""
        return np.flatnonzero(self.labelled if self.test is None else self.labelled & ~self.test)

    @property
    def unlabelled_rows(self) -> Array:
        return np.flatnonzero(~self.labelled)

    @property
    def test_rows(self) -> Array:
        return np.arange(0) if self.test is None else np.flatnonzero(self.test)

    @cached_property
    def units(self) -> Array:
        """A number for each group, and one of its own for each sample that is in none."""
        if not self.groups:
            return np.arange(len(self))
        return numbered([group or row for row, group in enumerate(self.groups)])

    def patients(self, kind: Kind) -> Array:
        """Whom each sample is of. Where all signals are one wearer's, each window counts."""
        is_one_wearer = kind == "signal" and not self.units.any()
        return np.arange(len(self)) if is_one_wearer else self.units

    def in_content_order(self, rows: Array) -> Array:
        """These rows by a hash of their group and content, so that the file's order has no say.

        Signals, images and sound keep their order, since it shows which are too alike to be parted.
        """
        if self.spans is not None or not self.only_text_and_tables:
            return rows
        of_row, of_group = self._content_hashes
        return rows[np.lexsort((of_row[rows], of_group[rows]))]

    @cached_property
    def _content_hashes(self) -> tuple[Array, Array]:
        """Of each row's content with its labels; and of its group, or else its content alone."""
        contents = {
            name: column.copies if column.dense else _hashed(column.digests)
            for name, column in sorted(self.columns.items())
        }
        frame = pd.DataFrame(contents, index=range(len(self)))
        of_group = np.array(pd.util.hash_pandas_object(frame, index=not contents))
        of_labels = _hashed(["|".join(labels) for labels in dict.fromkeys(self.labels)])
        of_row = pd.util.hash_array(of_group ^ of_labels[self.kinds])
        if self.outcomes is not None:
            of_row ^= pd.util.hash_array(self.outcomes)
        if self.groups:
            has_group = np.array(self.groups, object) != ""
            of_group[has_group] = _hashed(self.groups)[has_group]
        return of_row, of_group

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash for each sample, equal exactly where all their modalities are."""
        return list(self._iter_digests())

    def _iter_digests(self) -> Iterator[bytes]:
        columns = [self.columns[name] for name in sorted(self.columns)]
        # A table's digests are cheap to make and too many to keep.
        by_column = [
            column.iter_digests() if column.kind == "table" else column.digests
            for column in columns
        ]
        return (hashlib.sha256(b"|".join(parts)).digest() for parts in zip(*by_column, strict=True))

    @cached_property
    def copies(self) -> Array:
        """A number for each sample, equal where all their modalities are."""
        return jointly_numbered([column.copies for column in self.columns.values()], len(self))

    @cached_property
    def fingerprints(self) -> tuple[str, str]:
        """A hash of the labelled samples, with labels and split, and a hash of the others."""
        if self.labelled.all():
            return self._fingerprint(), ""
        labelled = self.take(np.flatnonzero(self.labelled))
        unlabelled = self.take(self.unlabelled_rows)
        return labelled._fingerprint(), unlabelled._fingerprint()

    def _fingerprint(self) -> str:
        header = repr((self.labels, self.test_rows.tolist(), sorted(self.columns))).encode()
        digest = hashlib.sha256(header)
        if self.outcomes is not None:
            digest.update(self.outcomes.tobytes())
        for sample_digest in self._iter_digests():
            digest.update(sample_digest)
        return digest.hexdigest()

    def shapes(self) -> dict[str, Shape]:
        """The shape of each modality that some sample has."""
        columns = self.columns.items()
        return {name: column.shape() for name, column in columns if column.present.any()}

    def where(self, row: int) -> str:
        return self.places[row] if self.places else f"{self.source}/{self.ids[row]}"

    def targets(self, classes: Sequence[str]) -> Array:
        """(n, classes): whether a sample has each class."""
        index = {label: position for position, label in enumerate(classes)}
        distinct = dict.fromkeys(self.labels)
        targets = np.zeros((len(distinct), len(classes)), bool)
        for kind, labels in enumerate(distinct):
            targets[kind, [index[label] for label in labels]] = True
        return targets[self.kinds]

    @property
    def truth(self) -> Array:
        """(n, 2): the outcome, and 1 for an event or an anomaly."""
        outcomes = np.zeros(len(self)) if self.outcomes is None else self.outcomes
        happened = (ANOMALY,) if self.for_anomalies else (EVENT,)
        return np.c_[outcomes, [labels == happened for labels in self.labels]]

    def take(self, rows: Iterable[int], keep_empty: bool = False) -> "Samples":
        """These samples only. A modality that none of them has is dropped, unless `keep_empty`."""
        chosen = rows if isinstance(rows, np.ndarray) and len(rows) else np.fromiter(rows, int)

        def pick(values: Any) -> Any:
            if isinstance(values, list):
                return [values[row] for row in chosen.tolist()]
            return None if values is None else values[chosen]

        columns = {}
        for name, column in self.columns.items():
            taken = replace(column, values=pick(column.values))
            if keep_empty or taken.present.any():
                columns[name] = taken
        picked = {name: pick(getattr(self, name)) for name in _PER_SAMPLE}
        return replace(self, columns=columns, **picked)

    def noting(self, cause: str, doubt: bool = False) -> "Samples":
        note = Problem(self.source, cause, fatal=False, doubt=doubt)
        return replace(self, problems=[*self.problems, note])


def _hashed(keys: Sequence[str] | Sequence[bytes]) -> Array:
    return np.asarray(pd.util.hash_array(np.array(keys, object)))
