"""Doubts that can make a score false. Each stops a run, until a setting says that it is meant."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.common.words import is_named
from fedsift.config.settings import Settings, listed
from fedsift.data.checks.within_site import CELLS_PER_ROW
from fedsift.data.columns import Column
from fedsift.data.samples import SHARED_PATIENTS, Problem, Samples
from fedsift.schema import codings, tables
from fedsift.schema.codings import LABELS

_ENOUGH = 10
"""Rows outside the commonest class. With fewer, a column may tell the labels by chance."""


def within(samples: Samples, accept: Sequence[str]) -> Iterator[Problem]:
    if samples.for_anomalies:  # no model sees a fault's label
        return
    rows = chunks.some(np.flatnonzero(samples.labelled), CELLS_PER_ROW)
    for name, column in samples.columns.items():
        if column.dense and column.kind == "table" and len(rows):
            yield from _labels_among_inputs(samples, _inputs(name, column, rows), rows, accept)
    if samples.groups and samples.test is not None and len(set(samples.groups)) > 1:
        yield from _groups_on_both_sides(samples, samples.groups, accept)


def _groups_on_both_sides(
    samples: Samples, groups: Sequence[str], accept: Sequence[str]
) -> Iterator[Problem]:
    keys = [group.casefold().lstrip("0") for group in groups]
    trained = {keys[row] for row in samples.train_rows.tolist() if groups[row]}
    crossing = [row for row in samples.test_rows.tolist() if groups[row] and keys[row] in trained]
    if crossing:
        cause = (
            f"its group is trained on too ({len(crossing)} such test samples), so scores"
            " flatter. Put each group on one side of the split."
        )
        where = samples.where(crossing[0])
        yield Problem.unless(SHARED_PATIENTS in accept, where, cause, SHARED_PATIENTS)


def _inputs(modality: str, table: Column, rows: Array) -> dict[str, Array]:
    """A number for each cell of each named column; or, in an array, for each distinct row."""
    if not table.shape().flexible:
        copies = table.copies[rows]
        return {modality: copies} if len(np.unique(copies)) < len(rows) / 5 else {}
    columns = {}
    for name, positions in tables.by_column(table.channels).items():
        cells = table.values[rows[:, None], positions]
        is_numeric = table.channels[positions[-1]] == name
        columns[name] = cells[:, 0] if is_numeric else cells @ np.arange(1, 1 + len(positions))
    return columns


def _labels_among_inputs(
    samples: Samples, columns: Mapping[str, Array], rows: Array, accept: Sequence[str]
) -> Iterator[Problem]:
    source, labels = samples.source, samples.kinds[rows]
    flags = {name: values == 1 for name, values in columns.items() if np.isin(values, (0, 1)).all()}
    copies = _copies_of_a_class(samples, rows, flags) if flags else []
    telling = [
        name
        for name, values in columns.items()
        if name in copies or _gives_label_away(values, labels)
    ]
    is_sure = len(labels) - np.bincount(labels).max() >= _ENOUGH
    for name in telling:
        cause = (
            f"column '{name}' gives the label away. If it is not known before the label is, set"
            f" ignore={name}."
        )
        is_meant = is_named(name, accept)
        # Where many measurements part the classes, those are just far apart.
        is_one_of_many = len(telling) > 2 and len(np.unique(columns[name])) > len(labels) / 5
        if is_meant or name in copies or (is_sure and not is_one_of_many):
            yield Problem.unless(is_meant, source, cause, name)
        else:
            yield Problem.doubting(source, cause)
    if is_sure and not telling:
        yield from _other_classes_among_inputs(source, flags, labels, accept)


def _other_classes_among_inputs(
    source: str, flags: Mapping[str, Array], labels: Array, accept: Sequence[str]
) -> Iterator[Problem]:
    for label in np.unique(labels)[:50]:
        has_it = labels == label
        others = [
            name for name, flag in flags.items() if flag.sum() >= 3 and not flag[has_it].any()
        ]
        totals = np.sum([flags[name][~has_it] for name in others], axis=0)
        if len(others) > 1 and np.mean(totals == 1) >= 0.99:
            names = ",".join(others)
            cause = (
                f"the columns {names} add up to one with the label, and so give it away. If they"
                f" are classes too, set class-columns to all of them; or else ignore={names}."
            )
            yield Problem.unless(
                all(is_named(name, accept) for name in others), source, cause, names
            )
            return


def _copies_of_a_class(samples: Samples, rows: Array, flags: Mapping[str, Array]) -> list[str]:
    kinds = dict.fromkeys(samples.labels)
    targets = [
        np.array([label in kind for kind in kinds])[samples.kinds[rows]]
        for label in samples.classes[:50]
    ]
    return [name for name in flags if any(_is_copy(flags[name], target) for target in targets)]


def _is_copy(flag: Array, has_class: Array) -> bool:
    """Whether a flag is one class, or its opposite, in more rows than chance would give."""
    rarer = min(has_class.sum(), (~has_class).sum())
    differing = min((flag != has_class).sum(), (flag == has_class).sum())
    return bool(rarer >= 3 and rarer * len(flag) >= 300 and differing <= rarer / 100)


def _gives_label_away(values: Array, labels: Array) -> bool:
    """Whether a column's value, its being filled, or a few thresholds tell nearly every label."""
    count = len(labels)
    if count < 20 or count - np.bincount(labels).max() < min(_ENOUGH, count / 20):
        return False
    levels = np.unique(values, return_inverse=True)[1]
    missing = np.isnan(values)
    may_be_codes = not (values[~missing] % 1).any() or levels.max() <= 2 * len(np.unique(labels))
    few_levels = may_be_codes and levels.max() < count / 5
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
    """Whether 99 % of the rows have the commonest label of their key, and most rare ones too."""
    pairs, counts = np.unique(np.c_[keys, labels], axis=0, return_counts=True)
    key_starts = np.unique(pairs[:, 0], return_index=True)[1]
    wrong = len(labels) - np.maximum.reduceat(counts, key_starts).sum()
    return bool(wrong <= min(len(labels) / 100, (len(labels) - np.bincount(labels).max()) / 5))


# ---- Between sites ----


def between(sites: Mapping[str, Samples], settings: Settings, is_dealt: bool) -> Iterator[Problem]:
    """`is_dealt` if the sites are parts of one data set, whose labels are coded in one way."""
    accept = listed(settings.accept)
    if not is_dealt and settings.task == "classification":
        for cause in _other_codes(sites):
            yield Problem.unless(LABELS in accept, "", cause, LABELS)
    for where, cause in _leaks(sites):
        is_meant = is_dealt or SHARED_PATIENTS in accept
        yield Problem.unless(is_meant, where, cause, SHARED_PATIENTS)
    if settings.group_column and not (is_dealt or any(site.groups for site in sites.values())):
        cause = f"No site has a column '{settings.group_column}'. Correct 'group-column'."
        yield Problem.unless(SHARED_PATIENTS in accept, "", cause, SHARED_PATIENTS)
    if {"window", "file"} <= {
        site.plan.sample for site in sites.values() if site.plan.having("channel")
    }:
        cause = "Some sites' recordings are short, and are a sample each, and others' are not."
        yield Problem("", f"{cause} Set sample=file or sample=window.")


def _other_codes(sites: Mapping[str, Samples]) -> Iterator[str]:
    classes = {name: site.classes for name, site in sites.items()}
    every_label = {label for labels in classes.values() for label in labels}
    is_multi_label = any(site.multi_label for site in sites.values())
    if len(sites) > 1 and len(every_label) == 1 and not is_multi_label:
        yield f"All labels are '{min(every_label)}', so any model scores 100 %. Check the labels."
    yield from codings.differences(
        classes, lambda low, high: _match_if_shifted(sites[low], sites[high])
    )


def _match_if_shifted(low: Samples, high: Samples) -> bool:
    """Whether two tables' class means lie far nearer with one's codes shifted than as they are."""
    first, second = low.columns.get("table"), high.columns.get("table")
    if not (first and second and first.dense and second.dense and first.shape().flexible):
        return False
    values = first.values, second.aligned(first.shape()).values
    means = []
    for site, table in zip((low, high), values, strict=True):
        targets = site.targets(sorted(site.classes, key=int)).T
        means.append(targets @ np.nan_to_num(table) / (targets @ ~np.isnan(table)).clip(1))
    scale = np.nan_to_num(values[0]).std(axis=0) + 1e-9
    shifted, plain = (means[0] - means[1]) / scale, (means[0][1:] - means[1][:-1]) / scale
    return bool(np.mean(shifted**2) < np.mean(plain**2) / 2)


def _leaks(sites: Mapping[str, Samples]) -> Iterator[tuple[str, str]]:
    """The place and cause for each site with test samples that another site trains on."""
    if len(sites) < 2:
        return
    sites = {name: site for name, site in sites.items() if not site.only_text_and_tables}
    trained = {
        site.digests[row]: (name, row)
        for name, site in sites.items()
        for row in site.train_rows.tolist()
    }
    for name, site in sites.items():
        twins = {row: trained.get(site.digests[row]) for row in site.test_rows.tolist()}
        leaks = [(row, *twin) for row, twin in twins.items() if twin and twin[0] != name]
        if leaks:
            row, twin_site, twin_row = leaks[0]
            yield (
                site.where(row),
                f"this test sample is a duplicate of {sites[twin_site].where(twin_row)}, which"
                f" another site trains on ({len(leaks)} such samples). Remove them.",
            )
