"""Doubts that arise only when sites are compared: of labels, columns, units and shared samples."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.checks.within_site import CELLS_PER_ROW
from fedsift.data.columns import Column
from fedsift.data.planning.identifiers import is_personal
from fedsift.data.samples import Problem, Samples
from fedsift.schema import frame, tables
from fedsift.schema.codings import similar_labels


def doubts(sites: Mapping[str, Samples]) -> list[Problem]:
    classes = sorted({label for site in sites.values() for label in site.classes})
    causes = [
        f"The labels '{first}' and '{second}' nearly match. If they are one, spell them alike."
        for first, second in similar_labels(classes)
        if any({first, second} <= set(site.classes) for site in sites.values())
    ]
    shared_tables = _shared_tables(sites)
    for columns in shared_tables:
        categories = _categories(columns)
        causes += _absent_columns(categories, list(columns))
        causes += _unshared_categories(categories)
    for columns in shared_tables:
        causes += _disjoint_ranges(columns, sites)
    for columns in shared_tables:
        causes += _different_codes(columns)
    causes += _unshared_modalities(sites)
    causes += _different_units(sites)
    is_plain = not any(
        site.multi_label or site.outcomes is not None or site.for_anomalies
        for site in sites.values()
    )
    if len(classes) == len(sites) == 1 and is_plain:
        causes.append(
            f"All labels are '{classes[0]}', so any model scores 100 %. Check the labels, or"
            " 'folders'. To learn from normal samples alone, set task=anomaly."
        )
    held = [site.classes for site in sites.values() if site.classes and not site.multi_label]
    if len(classes) > 1 and held and max(map(len, held)) == 1:
        causes.append(
            "No site holds two classes, so whatever differs between the sites will pass for a"
            " difference between the classes. Add some of another class at any site."
        )
    causes += _twins(sites)
    return [Problem.doubting("", cause) for cause in causes]


def _shared_tables(sites: Mapping[str, Samples]) -> list[dict[str, Column]]:
    """Each table with named columns that several sites have, by site."""
    by_modality: dict[str, dict[str, Column]] = defaultdict(dict)
    for name, site in sites.items():
        for modality, column in site.columns.items():
            if column.dense and column.shape().flexible:
                by_modality[modality][name] = column
    return [columns for columns in by_modality.values() if len(columns) > 1]


def _categories(columns: dict[str, Column]) -> dict[str, dict[str, set[str]]]:
    """The categories of each of a table's columns, at each site that has that column."""
    categories: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for site, column in columns.items():
        for channel in column.channels:
            categories[tables.column_of(channel)][site].add(tables.category_of(channel))
    return categories


def _absent_columns(categories: dict[str, dict[str, set[str]]], sites: list[str]) -> Iterator[str]:
    incomplete = [name for name, by_site in categories.items() if len(by_site) < len(sites)]
    for name in incomplete[:50]:
        lacking = [site for site in sites if site not in categories[name]]
        candidates = [column for column in incomplete if lacking[0] in categories[column]]
        similar = get_close_matches(name, candidates, 1)
        hint = f" If {similar[0]!r} is the same, give both one name." if similar else ""
        yield (
            f"Column '{name}' is empty or absent at {_listed(lacking)}, and counts as missing"
            f" there.{hint}"
        )


def _listed(sites: list[str]) -> str:
    first = ", ".join(map(repr, sites[:3]))
    return f"{first} and {len(sites) - 3} more" if len(sites) > 3 else first


def _unshared_categories(categories: dict[str, dict[str, set[str]]]) -> Iterator[str]:
    for name, by_site in categories.items():
        holders = Counter(word for words in by_site.values() for word in words)
        for site, words in by_site.items():
            if len(by_site) > 1 and len(words) > 1 and all(holders[word] == 1 for word in words):
                yield (
                    f"In column '{name}', no other site has any of the categories of '{site}',"
                    f" such as '{max(words)}'. Use the same words everywhere."
                )
                break


def _disjoint_ranges(columns: dict[str, Column], sites: Mapping[str, Samples]) -> Iterator[str]:
    """Columns whose range at one site misses that at the median site with the same classes.

    A change of units that is too small for the frame to see still moves a column's whole range.
    """
    ranges: dict[tuple[str, tuple[str, ...]], dict[str, Array]] = defaultdict(dict)
    for site, column in columns.items():
        classes = tuple(sites[site].classes)
        rows = chunks.some(np.arange(len(column.values)), CELLS_PER_ROW)
        for channel, values in zip(column.channels, column.values[rows].T, strict=True):
            known = values[~np.isnan(values)]
            if len(known) >= 20 and not tables.category_of(channel):
                ranges[channel, classes][site] = np.quantile(known, [0.05, 0.95])
    for (channel, _), by_site in ranges.items():
        names = list(by_site)
        ends = np.array(list(by_site.values()))
        median_site = np.argsort(ends.sum(axis=1), kind="stable")[len(names) // 2]
        low, high = ends[median_site]
        apart = np.flatnonzero((ends[:, 1] < low) | (ends[:, 0] > high))
        if len(apart) and ends.max() - ends.min() != 1 and not is_personal(channel):
            odd_low, odd_high = ends[apart[0]]
            yield (
                f"Column '{channel}' runs from {odd_low:.4g} to {odd_high:.4g}"
                f" at '{names[apart[0]]}', and from {low:.4g} to {high:.4g} at"
                f" '{names[median_site]}'. Check its scale and units, and 'missing'."
            )


def _different_codes(columns: dict[str, Column]) -> Iterator[str]:
    """Columns of two answers that are, say, 0 and 1 at one site, and 1 and 2 at another."""
    codings: dict[str, dict[str, str]] = defaultdict(dict)
    not_binary = set()
    for site, column in columns.items():
        for channel, values in zip(column.channels, column.values[:2000].T, strict=True):
            levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
            if len(levels) == 2 and counts.sum() >= 20 and not (levels % 1).any():
                codings[channel].setdefault(f"{levels[0]:g} or {levels[1]:g}", site)
            elif len(levels) > 2:
                not_binary.add(channel)
    for channel, site_of in codings.items():
        if len(site_of) > 1 and channel not in not_binary:
            both = ", and ".join(f"{coding} at '{site}'" for coding, site in site_of.items())
            yield f"Column '{channel}' is {both}. Use the same codes everywhere."


def _unshared_modalities(sites: Mapping[str, Samples]) -> Iterator[str]:
    holders = Counter(modality for site in sites.values() for modality in site.columns)
    for name, site in sites.items():
        if len(sites) > 1 and all(holders[modality] == 1 for modality in site.columns):
            yield (
                f"No other site has a modality of '{name}', such as '{min(site.columns)}', so it"
                " can learn nothing from them. Give a sensor or a column one name everywhere."
            )


def _different_units(sites: Mapping[str, Samples]) -> Iterator[str]:
    site_by_unit: dict[str, dict[str, str]] = defaultdict(dict)
    for name, site in sites.items():
        for modality, column in site.columns.items():
            site_by_unit[modality][column.unit] = name
    for modality, site_of in site_by_unit.items():
        stated = [f"in {unit} at '{name}'" for unit, name in site_of.items() if unit]
        if len(stated) > 1:
            yield f"'{modality}' is {' and '.join(stated)}. Export it in one unit."


def _twins(sites: Mapping[str, Samples]) -> Iterator[str]:
    """Sites that hold the same samples. Only those of one size are compared."""
    sizes = Counter(map(len, sites.values()))
    first_with: dict[bytes, str] = {}
    for name, site in sites.items():
        if sizes[len(site)] > 1 and len(np.unique(site.copies)) >= frame.FEWEST_VALUES:
            digest = hashlib.sha256(b"".join(sorted(site.digests))).digest()
            if (twin := first_with.setdefault(digest, name)) != name:
                yield f"The sites '{twin}' and '{name}' hold the same samples. Remove one."
