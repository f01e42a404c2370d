"""Holding out test samples, splitting pooled data into sites, and thinning for experiments."""

import hashlib
from collections import Counter
from dataclasses import replace
from itertools import compress

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import is_named
from fedsift.config.settings import Settings, listed
from fedsift.data.numbering import jointly_numbered, rows_by
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.values import RULES

TEST_SHARE = 0.2
FOLDS = 3


def hold_out(
    samples: Samples, rng: np.random.Generator, stable: bool = False, rules: int = RULES
) -> Samples:
    """Mark a fifth of the labelled samples as test samples, unless the data says which they are.

    What would give a test sample away to training is left out: an overlapping window, or an
    unlabelled sample of its group. If the split must be `stable`, each group or sample is drawn by
    itself, so that adding one moves no other.
    """
    if samples.for_anomalies:
        return _with_faults_held_out(samples, rng, rules)
    if samples.test is not None:
        cause = "test samples have no label to be scored against; left out."
        return _without(samples, samples.test & ~samples.labelled, cause)
    rows = np.flatnonzero(samples.labelled)
    if rules >= 2:
        rows = samples.in_content_order(rows)
    test = np.zeros(len(samples), bool)
    if not (samples.groups or stable) and samples.spans is None:
        test[rows] = _stratified(samples.kinds[rows], samples.copies[rows], rng)
        return replace(samples, test=test, is_drawn=True)

    labelled = samples
    if not np.array_equal(rows, np.arange(len(samples))):
        labelled = samples.take(rows, keep_empty=True)
    if samples.groups and labelled.groups and (stable or len(set(labelled.groups)) > 1):
        chosen = _by_hash(labelled, rng) if stable else _by_group(labelled.units, rng)
        test[rows] = chosen
        test_groups = set(compress(samples.groups, test)) - {""}
        in_test_group = np.array([group in test_groups for group in samples.groups])
        cause = "unlabelled samples are of a test sample's group; left out."
        return _without(replace(samples, test=test, is_drawn=True), in_test_group & ~test, cause)
    if labelled.groups:
        cause = "it has only one group, so the group cannot guide the split."
        samples = samples.noting(cause, doubt=True)
    if samples.spans is None:
        if stable:
            test[rows] = _by_hash(labelled, rng)
        else:
            test[rows] = _stratified(labelled.kinds, labelled.copies, rng)
        return replace(samples, test=test, is_drawn=True)
    test[rows] = _last_in_time(labelled)
    return _without_overlaps(replace(samples, test=test))


def _with_faults_held_out(samples: Samples, rng: np.random.Generator, rules: int) -> Samples:
    """Test on every fault, and on a fifth of the normal samples: of signals, on the latest."""
    is_fault = samples.truth[:, 1] > 0
    if samples.test is not None:
        return replace(samples, test=samples.test | is_fault)
    if samples.only_text_and_tables or len(set(samples.groups or ())) > 1:
        drawn = hold_out(replace(samples, for_anomalies=False), rng, rules=rules)
        samples = replace(drawn, for_anomalies=True)
        return _with_faults_held_out(samples, rng, rules)
    return _without_overlaps(replace(samples, test=_last_in_time(samples) | is_fault))


def _without_overlaps(samples: Samples) -> Samples:
    if samples.spans is None or samples.test is None:
        return samples
    # A window overlaps a test window if more of those start before its end than end by its start.
    test_starts, test_ends = np.sort(samples.spans[samples.test], axis=0).T
    started = np.searchsorted(test_starts, samples.spans[:, 1])
    ended = np.searchsorted(test_ends, samples.spans[:, 0], "right")
    cause = "windows overlap the cut before the test part; left out."
    return _without(samples, (started > ended) & ~samples.test, cause)


def _without(samples: Samples, unwanted: Array, cause: str) -> Samples:
    """Leave out the samples in a mask, and note how many and why."""
    if not unwanted.any():
        return samples
    return samples.take(np.flatnonzero(~unwanted)).noting(f"{unwanted.sum()} {cause}")


def _by_group(units: Array, rng: np.random.Generator) -> Array:
    """Choose whole groups in random order, if each brings the test share closer to a fifth."""
    sizes = np.bincount(units).tolist()
    chosen = np.zeros(len(sizes), bool)
    taken = 0
    for unit in rng.permutation(len(sizes)).tolist():
        if taken + sizes[unit] / 2 <= TEST_SHARE * len(units):
            chosen[unit] = True
            taken += sizes[unit]
    if not taken:
        chosen[np.argmin(sizes)] = True
    return chosen[units]


def _by_hash(samples: Samples, rng: np.random.Generator) -> Array:
    """Choose each sample by a salted hash of its group, or of its values if it has none."""
    salt = rng.bytes(16)
    groups = samples.groups or [""] * len(samples)
    digests = [b""] * len(samples) if all(groups) else _independent_digests(samples)
    keys = (
        group.encode() if group else digest for group, digest in zip(groups, digests, strict=True)
    )
    draws = [int.from_bytes(hashlib.sha256(salt + key).digest()[:4]) for key in keys]
    return np.array(draws) < TEST_SHARE * 2**32


def _independent_digests(samples: Samples) -> list[bytes]:
    """Hash each sample's values, without the categories and columns that only others have."""
    hashes = [hashlib.sha256() for _ in range(len(samples))]
    for _, column in sorted(samples.columns.items()):
        names = np.array([channel.encode() for channel in column.channels], object)
        for row in np.flatnonzero(column.present):
            if column.kind == "table":
                values = column.values[row]
                nonzero = np.nan_to_num(values) != 0
                hashes[row].update(b"|".join(names[nonzero]) + values[nonzero].tobytes())
            else:
                hashes[row].update(column.digests[row])
    return [sample_hash.digest() for sample_hash in hashes]


def _last_in_time(samples: Samples) -> Array:
    """Choose the last fifth of each class."""
    test = np.zeros(len(samples), bool)
    for rows in rows_by(samples.kinds):
        test[rows[len(rows) - round(TEST_SHARE * len(rows)) :]] = True
    return test


def _stratified(kinds: Array, copies: Array, rng: np.random.Generator) -> Array:
    """Choose a fifth of each class, rounded at random, and never all. Copies stay together."""
    test = np.zeros(len(kinds), bool)
    for rows in rows_by(kinds):
        contents = jointly_numbered([copies[rows]], len(rows))
        distinct = contents.max() + 1
        count = min(int(TEST_SHARE * distinct + rng.random()), distinct - 1)
        test[rows] = np.isin(contents, rng.permutation(distinct)[:count])
    return test


def kinds_of(targets: Array) -> Array:
    """A number for each sample, which is equal where their sets of labels are."""
    if not targets.size:
        return np.zeros(len(targets), int)
    return np.unique(np.packbits(targets, axis=1), axis=0, return_inverse=True)[1].ravel()


def last_fifth(targets: Array) -> Array:
    """Mark the last fifth of each class. A random fifth would leak, since windows overlap."""
    held_out = np.zeros(len(targets), bool)
    kinds = kinds_of(targets)
    for kind in np.unique(kinds):
        rows = np.flatnonzero(kinds == kind)
        held_out[rows[len(rows) - len(rows) // 5 :]] = True
    return held_out


def folds(targets: Array) -> Array:
    """Each sample's fold: a stretch of its class, since neighbours in time are too alike.

    A table's rows come in the order of their hashes, so for them a stretch is a random draw.
    """
    fold = np.zeros(len(targets), int)
    for offset, rows in enumerate(rows_by(targets.argmax(axis=1))):
        fold[rows] = (np.arange(len(rows)) * FOLDS // len(rows) + offset) % FOLDS
    return fold


def dirichlet_sites(
    pooled: Samples, sites: int, alpha: float, rng: np.random.Generator
) -> dict[str, Samples]:
    """Draw each site's class mix, then deal out each class in proportion to the sites' shares.

    A group goes to one site whole. A site that would be empty takes one unit from the largest.
    """
    units = rows_by(pooled.units)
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
    digits = len(str(sites))
    by_name = {}
    for number, site in enumerate(dealt, 1):
        rows = sorted(row for unit in site for row in units[unit])
        by_name[f"site-{number:0{digits}}"] = pooled.take(rows)
    return by_name


def thin(samples: Samples, name: str, settings: Settings, rng: np.random.Generator) -> Samples:
    """Take away training labels and modalities, as the experiment settings ask."""
    kept = _rows_that_keep_labels(samples, settings, rng)
    unlabelled_site = is_named(name, listed(settings.unlabelled_sites))
    hidden = np.zeros(len(samples), bool)
    hidden[samples.train_rows] = True
    if not unlabelled_site:
        hidden[kept] = False
    if hidden.any() and (unlabelled_site or settings.keep_unlabelled):
        labels = [() if hide else label for label, hide in zip(samples.labels, hidden, strict=True)]
        samples = replace(samples, labels=labels, hidden=hidden)
    elif hidden.any():
        samples = samples.take(np.flatnonzero(~hidden))
    if settings.missing_modalities:
        samples = _drop_modalities(samples, settings.missing_modalities, rng)
    return samples


def _rows_that_keep_labels(
    samples: Samples, settings: Settings, rng: np.random.Generator
) -> list[int]:
    """The training rows within `classes-per-site` and `labels-per-class`."""
    rows = samples.train_rows.tolist()
    if settings.classes_per_site != "all":
        classes = sorted({label for row in rows for label in samples.labels[row]})
        drawn = rng.permutation(len(classes))[: settings.classes_per_site]
        kept_classes = {classes[index] for index in drawn}
        rows = [row for row in rows if kept_classes.issuperset(samples.labels[row])]
    if settings.labels_per_class == "all":
        return rows
    counts: Counter[tuple[str, ...]] = Counter()
    first_rows = []
    for row in rows:
        counts[samples.labels[row]] += 1
        if counts[samples.labels[row]] <= settings.labels_per_class:
            first_rows.append(row)
    return first_rows


def _drop_modalities(samples: Samples, chance: float, rng: np.random.Generator) -> Samples:
    """Drop each modality with this chance, but never all. Samples left with none go too."""
    draws = {name: rng.random() for name in samples.columns}
    threshold = min(chance, max(draws.values()))
    columns = {name: column for name, column in samples.columns.items() if draws[name] >= threshold}
    thinned = replace(samples, columns=columns)
    return thinned.take(np.flatnonzero(thinned.present))
