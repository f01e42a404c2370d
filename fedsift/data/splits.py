"""Holding out test samples, splitting pooled data into sites, and thinning for experiments."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.records import Array
from fedsift.settings import Settings

TEST_SHARE = 0.2


def hold_out(samples: Samples, rng: np.random.Generator) -> Samples:
    """Mark a fifth as test samples, unless the data says which they are."""
    if samples.test is not None:
        return samples
    if samples.groups is not None and len(set(samples.groups)) > 1:
        return replace(samples, test=_by_group(samples.groups, rng))
    if samples.groups is not None:
        samples = samples.noting("it has only one group, so the group cannot guide the split.")
    if samples.spans is not None:
        return _by_time(samples, samples.spans)
    return replace(samples, test=_stratified(samples, rng))


def _rows_by(keys: Iterable[Hashable]) -> list[list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return list(rows.values())


def _by_group(groups: list[str], rng: np.random.Generator) -> Array:
    """Whole groups, in random order, while each brings the test share closer to a fifth."""
    test, wanted = np.zeros(len(groups), bool), TEST_SHARE * len(groups)
    members = _rows_by(group or row for row, group in enumerate(groups))
    taken = 0
    for index in rng.permutation(len(members)):
        if taken + len(members[index]) / 2 <= wanted:
            test[members[index]] = True
            taken += len(members[index])
    if not taken:
        test[min(members, key=len)] = True
    return test


def _by_time(samples: Samples, spans: Array) -> Samples:
    """The last fifth of each class. Training windows that overlap a test window are dropped."""
    test = np.zeros(len(samples), bool)
    for rows in _rows_by(samples.labels):
        test[rows[len(rows) - round(TEST_SHARE * len(rows)) :]] = True
    starts, ends = np.sort(spans[test], axis=0).T
    overlaps = np.searchsorted(starts, spans[:, 1]) > np.searchsorted(ends, spans[:, 0], "right")
    kept = replace(samples, test=test).take(np.flatnonzero(test | ~overlaps))
    if dropped := len(samples) - len(kept):
        return kept.noting(f"{dropped} windows overlap the cut before the test part; left out.")
    return kept


def _stratified(samples: Samples, rng: np.random.Generator) -> Array:
    """A fifth of each class, rounded at random, never the whole class. Copies stay together."""
    test = np.zeros(len(samples), bool)
    for rows in _rows_by(samples.labels):
        copies = _rows_by(samples.digests[row] for row in rows)
        count = min(int(TEST_SHARE * len(copies) + rng.random()), len(copies) - 1)
        for index in rng.permutation(len(copies))[:count]:
            test[[rows[position] for position in copies[index]]] = True
    return test


def dirichlet_sites(
    pooled: Samples, sites: int, alpha: float, rng: np.random.Generator
) -> dict[str, Samples]:
    """Draw each site's class mix, then deal out each class in proportion to the sites' shares.

    A group goes to one site whole. A site that would be empty takes one unit from the largest.
    """
    units = _rows_by(group or row for row, group in enumerate(pooled.groups or [""] * len(pooled)))
    if len(units) < sites:
        raise UserError(f"{pooled.source} is too small to split {sites} ways. Lower 'sites'.")
    classes = _rows_by(pooled.labels[unit[0]] for unit in units)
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


def thin(samples: Samples, settings: Settings, rng: np.random.Generator) -> Samples:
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
    if len(train) < len(samples.train_rows):
        samples = samples.take(sorted(train + samples.test_rows.tolist()))
    if settings.missing_modalities:
        draws = {name: rng.random() for name in samples.columns}
        bar = min(settings.missing_modalities, max(draws.values()))
        columns = {name: c for name, c in samples.columns.items() if draws[name] >= bar}
        usable = np.any([column.present for column in columns.values()], axis=0)
        samples = replace(samples, columns=columns).take(np.flatnonzero(usable))
    return samples
