"""Holding out test samples, splitting pooled data into sites, and thinning for experiments."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsift.common.records import Array
from fedsift.config.settings import Settings, listed
from fedsift.data.formats.names import is_named
from fedsift.data.samples import Samples, numbered, rows_by, together
from fedsift.errors import UserError

TEST_SHARE = 0.2
FOLDS = 3


def hold_out(samples: Samples, rng: np.random.Generator, stable: bool = False) -> Samples:
    """Mark a fifth of the labelled samples as test samples, unless the data says which they are.

    What would give a test sample away to training is left out: an overlapping window, or an
    unlabelled sample of its group. If the split must be `stable`, each group or sample is drawn by
    itself, so that adding one moves no other.
    """
    if samples.test is not None:
        cause = "test samples have no label to be scored against; left out."
        return _without(samples, samples.test & ~samples.labelled, cause)
    whole = samples.labelled.all()
    known = samples if whole else samples.take(np.flatnonzero(samples.labelled), keep_empty=True)
    test = np.zeros(len(samples), bool)
    if samples.groups and known.groups and (stable or len(set(known.groups)) > 1):
        test[samples.labelled] = _by_hash(known, rng) if stable else _by_group(known.groups, rng)
        tested = {group for group, held in zip(samples.groups, test, strict=True) if held and group}
        akin = np.array([group in tested for group in samples.groups]) & ~test
        cause = "unlabelled samples are of a test sample's group; left out."
        return _without(replace(samples, test=test), akin, cause)
    if known.groups:
        samples = samples.noting(
            "it has only one group, so the group cannot guide the split.", True
        )
    if samples.spans is None:
        test[samples.labelled] = (_by_hash if stable else _stratified)(known, rng)
        return replace(samples, test=test)
    test[samples.labelled] = _last_in_time(known)
    starts, ends = np.sort(samples.spans[test], axis=0).T
    begun = np.searchsorted(starts, samples.spans[:, 1])
    overlaps = begun > np.searchsorted(ends, samples.spans[:, 0], "right")
    cause = "windows overlap the cut before the test part; left out."
    return _without(replace(samples, test=test), overlaps & ~test, cause)


def _without(samples: Samples, unwanted: Array, cause: str) -> Samples:
    if not unwanted.any():
        return samples
    return samples.take(np.flatnonzero(~unwanted)).noting(f"{unwanted.sum()} {cause}")


def units_of(groups: Sequence[str]) -> Array:
    """A number for each group, and one of its own for each sample that is in none."""
    return numbered([group or row for row, group in enumerate(groups)])


def _by_group(groups: list[str], rng: np.random.Generator) -> Array:
    """Whole groups, in random order, while each brings the test share closer to a fifth."""
    units, wanted, taken = units_of(groups), TEST_SHARE * len(groups), 0
    sizes = np.bincount(units).tolist()
    chosen = np.zeros(len(sizes), bool)
    for unit in rng.permutation(len(sizes)).tolist():
        if taken + sizes[unit] / 2 <= wanted:
            chosen[unit], taken = True, taken + sizes[unit]
    if not taken:
        chosen[np.argmin(sizes)] = True
    return chosen[units]


def _by_hash(samples: Samples, rng: np.random.Generator) -> Array:
    salt, groups = rng.bytes(16), samples.groups or [""] * len(samples)
    values = [b""] * len(samples) if all(groups) else _own_digests(samples)
    keys = (group.encode() or own for group, own in zip(groups, values, strict=True))
    draws = [int.from_bytes(hashlib.sha256(salt + key).digest()[:4]) for key in keys]
    return np.array(draws) < TEST_SHARE * 2**32


def _own_digests(samples: Samples) -> list[bytes]:
    """Of each sample's values alone. A category or a column that only others have is no part."""
    found = [hashlib.sha256() for _ in range(len(samples))]
    for _, column in sorted(samples.columns.items()):
        names = np.array([each.encode() for each in column.channels], object)
        for row in np.flatnonzero(column.present):
            if column.kind == "table":
                held = np.nan_to_num(column.values[row]) != 0
                found[row].update(b"|".join(names[held]) + column.values[row][held].tobytes())
            else:
                found[row].update(column.digests[row])
    return [each.digest() for each in found]


def _last_in_time(samples: Samples) -> Array:
    """The last fifth of each class."""
    test = np.zeros(len(samples), bool)
    for rows in rows_by(samples.kinds):
        test[rows[len(rows) - round(TEST_SHARE * len(rows)) :]] = True
    return test


def _stratified(samples: Samples, rng: np.random.Generator) -> Array:
    """A fifth of each class, rounded at random, never the whole class. Copies stay together."""
    test = np.zeros(len(samples), bool)
    for rows in rows_by(samples.kinds):
        copies = together([samples.copies[rows]], len(rows))
        distinct = copies.max() + 1
        count = min(int(TEST_SHARE * distinct + rng.random()), distinct - 1)
        test[rows] = np.isin(copies, rng.permutation(distinct)[:count])
    return test


def kinds_of(targets: Array) -> Array:
    """A number for each sample, which is equal where their sets of labels are."""
    if not targets.size:
        return np.zeros(len(targets), int)
    return np.unique(np.packbits(targets, axis=1), axis=0, return_inverse=True)[1].ravel()


def last_fifth(targets: Array) -> Array:
    """A mask. Of each class the last and not a random fifth, since neighbouring windows overlap."""
    held_out = np.zeros(len(targets), bool)
    kinds = kinds_of(targets)
    for kind in np.unique(kinds):
        rows = np.flatnonzero(kinds == kind)
        held_out[rows[len(rows) - len(rows) // 5 :]] = True
    return held_out


def folds(targets: Array) -> Array:
    """Each sample's fold: a stretch of its class, since neighbours in time are too alike."""
    found = np.zeros(len(targets), int)
    for turn, rows in enumerate(rows_by(targets.argmax(axis=1))):
        found[rows] = (np.arange(len(rows)) * FOLDS // len(rows) + turn) % FOLDS
    return found


def dirichlet_sites(
    pooled: Samples, sites: int, alpha: float, rng: np.random.Generator
) -> dict[str, Samples]:
    """Draw each site's class mix, then deal out each class in proportion to the sites' shares.

    A group goes to one site whole. A site that would be empty takes one unit from the largest.
    """
    units = rows_by(units_of(pooled.groups or [""] * len(pooled)))
    if len(units) < sites:
        raise UserError(f"{pooled.source} is too small to split {sites} ways. Lower 'sites'.")
    classes = rows_by(pooled.kinds[[unit[0] for unit in units]])
    mix = rng.dirichlet(np.full(len(classes), alpha), sites) + 1e-12
    dealt: list[list[int]] = [[] for _ in range(sites)]
    for members, shares in zip(classes, mix.T, strict=True):
        cuts = np.rint(np.cumsum(shares / shares.sum()) * len(members)).astype(int)[:-1]
        for site, part in zip(dealt, np.split(rng.permutation(members), cuts), strict=True):
            site.extend(part.tolist())
    for site in dealt:
        if not site:
            site.append(max(dealt, key=len).pop())
    return {
        f"site-{number:0{len(str(sites))}}": pooled.take(sorted(r for u in site for r in units[u]))
        for number, site in enumerate(dealt, 1)
    }


def thin(samples: Samples, name: str, settings: Settings, rng: np.random.Generator) -> Samples:
    """Take away training labels and modalities, as the experiment settings ask."""
    train = samples.train_rows.tolist()
    if settings.classes_per_site != "all":
        held = sorted({label for row in train for label in samples.labels[row]})
        known = {held[index] for index in rng.permutation(len(held))[: settings.classes_per_site]}
        train = [row for row in train if known.issuperset(samples.labels[row])]
    if settings.labels_per_class != "all":
        seen: Counter[tuple[str, ...]] = Counter()
        first = []
        for row in train:
            seen[samples.labels[row]] += 1
            if seen[samples.labels[row]] <= settings.labels_per_class:
                first.append(row)
        train = first
    unlabelled = is_named(name, listed(settings.unlabelled_sites))
    taken = np.zeros(len(samples), bool)
    taken[samples.train_rows] = True
    taken[[] if unlabelled else train] = False
    if taken.any() and (unlabelled or settings.keep_unlabelled):
        labels = [() if gone else own for own, gone in zip(samples.labels, taken, strict=True)]
        samples = replace(samples, labels=labels, hidden=taken)
    elif taken.any():
        samples = samples.take(np.flatnonzero(~taken))
    if settings.missing_modalities:
        draws = {modality: rng.random() for modality in samples.columns}
        bar = min(settings.missing_modalities, max(draws.values()))
        columns = {m: c for m, c in samples.columns.items() if draws[m] >= bar}
        usable = np.any([column.present for column in columns.values()], axis=0)
        samples = replace(samples, columns=columns).take(np.flatnonzero(usable))
    return samples
