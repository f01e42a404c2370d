"""Which of its rows a site tells of, so that two visits or runs never differ by a few patients.

The coordinator can subtract one visit's sums from another's. So each set of rows whose sum it can
work out, such as a class, must be as it was before, or differ from that by enough patients. Until
then its new rows wait. If it has lost a row, it is withdrawn whole.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.privacy import small_cells
from fedsift.schema import tables
from fedsift.storage import records
from fedsift.storage.site import Released
from fedsift.storage.store import Store
from fedsift.values import Reading

BATCH = 10
"""The fewest patients, or a wearer's windows, by which the training rows as a whole may change."""
REMEMBERED = 4
"""Editions of each set, so that a file which is put back is compared with its own time too."""
_LEAST_TOLD = 0.75
_TRAINING, _TEST = "training", "test"


class Edition(NamedTuple):
    samples: Samples
    """All of the site's. A patient stays on the side of the split that chance first gave."""
    told: Samples
    """Those that what leaves is made of."""
    released: Released
    """What to remember, if anything does leave."""
    is_new: bool
    """Whether that differs from what was remembered."""


class _Set(NamedTuple):
    name: str
    members: Array
    needed: int


def edition_of(samples: Samples, reading: Reading, before: Released | None) -> Edition:
    state = hashlib.sha256(repr((samples.fingerprints, samples.groups)).encode()).hexdigest()
    released = before
    if released is None or released.state != state:
        released = _next(samples, reading, before, state)

    if not np.array_equal(released.test, samples.test_rows):
        samples = replace(samples, test=np.isin(np.arange(len(samples)), released.test))
    told = samples
    if len(released.rows) < len(samples):
        told = samples.take(released.rows, keep_empty=not len(released.rows))
    return Edition(samples, told, released, is_new=released is not before)


def edition_of_run(samples: Samples, reading: Reading, memory: Path) -> Edition:
    """In a run a site learns only from the rows that it tells of, so it needs nearly all."""
    earlier = records.load(memory, Released) if memory.exists() else None
    edition = edition_of(samples, reading, earlier)
    if len(edition.told.train_rows) < _LEAST_TOLD * len(edition.samples.train_rows):
        raise UserError(
            "The data differs from an earlier run's by so few patients that the two runs' sums"
            f" would give them away. Wait until {BATCH} have changed, and some of each class; or,"
            f" if nobody has kept anything of that run, delete {memory}."
        )
    return edition


def memory_of_runs(samples: Samples, reading: Reading, store: Store) -> Path:
    """Where runs are remembered. Two seeds draw splits that differ by many patients."""
    split = f"seed-{reading.seed}" if samples.is_drawn else "fixed-split"
    return store.root / f"released-{split}"


def noised_stamp(samples: Samples, store: Store) -> str:
    """Changes once as many patients have as there were. Before that, noise would drown the news."""
    state = hashlib.sha256(repr(samples.fingerprints).encode()).hexdigest()
    released, nothing = store.find(Released), np.zeros(0, "i8")
    if released and released.state == state:
        return state
    now = _hashes(samples)[samples.train_rows]
    if released:
        (before,) = released.sets[_TRAINING]
        if _changed_patients(now, before) < max(len(np.unique(before[:, 1])), 1):
            return released.state
    store.save(
        Released(state=state, rows=nothing, test=nothing, sides=nothing, sets={_TRAINING: [now]})
    )
    return state


def _next(samples: Samples, reading: Reading, before: Released | None, state: str) -> Released:
    hashes = _hashes(samples)
    if before and samples.is_drawn and samples.test is not None:
        is_known = np.isin(hashes[:, 1], before.sides[:, 0])
        was_test = np.isin(hashes[:, 1], before.sides[before.sides[:, 1] == 1, 0])
        samples = replace(
            samples, test=np.where(is_known, was_test, samples.test) & samples.labelled
        )
    is_test = np.isin(np.arange(len(samples)), samples.test_rows)
    sets = [*_sets(samples, reading), _Set(_TEST, is_test, BATCH)]

    history = dict(before.sets) if before else {}
    told = np.ones(len(samples), bool)
    if before and reading.is_guarded:
        _hold_back(told, hashes, sets[:-1], history)
        # Scores are only counts, so test rows are never withdrawn. New ones come with other news.
        is_new = is_test & ~np.isin(hashes[:, 0], _latest(history, _TEST)[:, 0])
        training = hashes[told & sets[0].members]
        if not _changed_patients(training, _latest(history, _TRAINING)) and is_new.sum() < BATCH:
            told &= ~is_new

    for name, members, _ in sets:
        now = hashes[told & members]
        if len(now) and _changed_patients(now, _latest(history, name)):
            history[name] = [*history.get(name, []), now][-REMEMBERED:]
    sides = np.unique(np.c_[hashes[:, 1], is_test][samples.labelled], axis=0)
    rows = np.flatnonzero(told)
    return Released(state=state, rows=rows, test=samples.test_rows, sides=sides, sets=history)


def _hold_back(
    told: Array, hashes: Array, sets: list[_Set], history: dict[str, list[Array]]
) -> None:
    """Take rows out of `told` until no set is near to what it has been. One may disturb another."""
    count = None
    while count != (count := told.sum()):
        for name, members, needed in sets:
            for before in reversed(history.get(name, [hashes[:0]])):
                now = hashes[told & members]
                if 0 < _changed_patients(now, before) < needed:
                    is_whole = np.isin(before[:, 0], now[:, 0]).all()
                    told &= ~members | (is_whole & np.isin(hashes[:, 0], before[:, 0]))


def _sets(samples: Samples, reading: Reading) -> Iterator[_Set]:
    """The training rows first."""
    training = np.isin(np.arange(len(samples)), samples.train_rows)
    batch = max(BATCH, reading.min_class_size)
    yield _Set(_TRAINING, training, batch)
    yield _Set("unlabelled", ~samples.labelled, batch)

    described = training if training.any() else ~samples.labelled
    targets = samples.targets(samples.classes)
    for modality, column in samples.columns.items():
        fewest, rows = reading.fewest(column.kind), described & column.present
        if column.kind == "signal":
            fewest = max(fewest, min(small_cells.fewest_windows(column), BATCH))
        yield _Set(repr([modality]), rows, fewest)
        for label, has_it in zip(samples.classes, targets.T, strict=True):
            yield _Set(repr([modality, label, True]), rows & has_it, fewest)
            if samples.multi_label:
                yield _Set(repr([modality, label, False]), rows & ~has_it, fewest)
        if column.kind != "table":
            continue
        # Products with a flag, or with a gap, are sums over the rows that have it.
        is_flag = small_cells.has_few_values(column.values[rows])
        for channel, values, flag in zip(column.channels, column.values.T, is_flag, strict=True):
            is_gap = np.isnan(values)
            if is_gap[rows].any():
                yield _Set(repr([modality, channel, "gap"]), rows & is_gap, fewest)
                yield _Set(repr([modality, channel, "filled"]), rows & ~is_gap, fewest)
            for value in np.unique(values[rows & ~is_gap]).tolist() if flag else []:
                yield _Set(repr([modality, channel, value]), rows & (values == value), fewest)


def _latest(history: dict[str, list[Array]], name: str) -> Array:
    return history.get(name, [np.zeros((0, 2), "i8")])[-1]


def _changed_patients(now: Array, before: Array) -> int:
    added, removed = ~np.isin(now[:, 0], before[:, 0]), ~np.isin(before[:, 0], now[:, 0])
    return len(np.union1d(now[added, 1], before[removed, 1]))


def _hashes(samples: Samples) -> Array:
    """(rows, 2): a hash of each row, and of its patient. No other row has a say in either."""
    groups = samples.groups or [""] * len(samples)
    contents = [
        hashlib.sha256(repr(row).encode()) for row in zip(samples.labels, groups, strict=True)
    ]
    if samples.outcomes is not None:
        for content_hash, outcome in zip(contents, samples.outcomes, strict=True):
            content_hash.update(outcome.tobytes())
    for modality, column in sorted(samples.columns.items()):
        names = np.array([channel.encode() for channel in column.channels], object)
        is_category = np.array([bool(tables.category_of(name)) for name in column.channels], bool)
        for row in np.flatnonzero(column.present):
            if column.kind == "table":
                said = column.known[row] & ~(is_category & (column.values[row] == 0))
                content = b"|".join(names[said]) + column.values[row, said].tobytes()
            else:
                content = column.digests[row]
            contents[row].update(modality.encode() + content)

    kinds = {column.kind for column in samples.columns.values()}
    is_one_wearer = kinds == {"signal"} and len(set(groups)) == 1
    copies: Counter[bytes] = Counter()
    pairs = []
    for content, group in zip(contents, groups, strict=True):
        copies[content.digest()] += 1
        of_row = hashlib.sha256(content.digest() + b"%d" % copies[content.digest()]).digest()
        of_patient = (
            hashlib.sha256(group.encode()).digest() if group and not is_one_wearer else of_row
        )
        pairs.append(of_row[:8] + of_patient[:8])
    return np.frombuffer(b"".join(pairs), "<i8").reshape(-1, 2)
