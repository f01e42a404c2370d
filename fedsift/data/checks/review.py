"""Doubts about data that reads well, but may not be what its owner thinks."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.checks.outliers import bounds
from fedsift.data.reading.clocks import is_serial
from fedsift.data.reading.table import is_personal
from fedsift.data.samples import Column, Problem, Samples
from fedsift.schema import tables

_CODE = re.compile(r"0|-1|-?9+|-?[789]{2,}|-9+\.9+")
_ROWS = 400
"""Sets how many rows are looked at: `chunks.CELLS` over this."""


def within(samples: Samples) -> Iterator[Problem]:
    rows = chunks.some(np.flatnonzero(samples.labelled), _ROWS)
    for name, column in samples.columns.items():
        if column.kind == "signal" and column.present.any():
            causes = _of_signal(name, column)
        elif column.shape().flexible and column.dense:
            causes = _of_table(column, rows, samples.kinds[rows])
        else:
            continue
        yield from (Problem.doubting(samples.source, cause) for cause in causes)
    if samples.groups and samples.test is not None:
        trained = {samples.groups[row] for row in samples.train_rows.tolist()} - {""}
        crossing = [row for row in samples.test_rows.tolist() if samples.groups[row] in trained]
        if crossing and len(set(samples.groups)) > 1:
            cause = (
                f"its group is trained on too ({len(crossing)} such test samples). Scores may"
                " flatter."
            )
            yield Problem.doubting(samples.where(crossing[0]), cause)


def between(sites: Mapping[str, Samples]) -> list[Problem]:
    classes = sorted({label for site in sites.values() for label in site.classes})
    causes = [*_alike(classes), *_absent(sites), *_apart(sites), *_codings(sites), *_unlike(sites)]
    if len(classes) == 1 and not any(site.multi_label for site in sites.values()):
        causes.append(
            f"All labels are '{classes[0]}', so any model scores 100 %. Check the labels, or"
            " 'folders'."
        )
    holders = Counter(label for site in sites.values() for label in site.classes)
    if sum(len(site.classes) > 1 for site in sites.values()) > 1 and max(holders.values()) == 1:
        causes.append("No two sites have a class in common. Give a class one name everywhere.")
    return [*(Problem.doubting("", cause) for cause in causes), *_leaks(sites)]


# ---- One site ----


def _of_signal(name: str, column: Column) -> Iterator[str]:
    length, width = column.shape().length, len(column.channels)
    if not column.shape().named and width >= max(4 * length, 32):
        yield (
            f"'{name}' has {length} time steps of {width} channels, so it looks transposed. A"
            " signal is (time, channels); swap those two axes if they are the other way round."
        )
    if column.dense and column.shape().named and length >= 8:
        some = column.values[chunks.some(np.flatnonzero(column.present), _ROWS * length)]
        steady = (np.ptp(some, axis=1) == 0).all(axis=0) & (np.ptp(some[:, 0], axis=0) > 0)
        for channel in (column.channels[at] for at in np.flatnonzero(steady)):
            yield (
                f"column '{channel}' changes between samples but never within one, as a subject's"
                f" or an activity's number would. Set ignore={channel}, or group-column={channel}."
            )


def _of_table(column: Column, rows: Array, kinds: Array) -> Iterator[str]:
    for name, channels in tables.by_column(column.channels).items():
        values = column.values[:, channels[0]]
        numeric = [column.channels[at] for at in channels] == [name]
        if numeric and _is_identifier(name, values[:20_000]):
            yield (
                f"column '{name}' looks like an identifier, and is input. Set ignore={name}, or"
                f" group-column={name}."
            )
            continue
        if numeric and len(np.unique(values[:1000])) >= 10 and is_serial(values):
            yield f"column '{name}' may hold a spreadsheet's dates, and is input. See 'ignore'."
        cells = column.values[rows[:, None], channels]
        cells = cells[:, 0] if numeric else cells @ np.arange(1, 1 + len(channels))
        if _gives_away(cells, kinds):
            yield (
                f"column '{name}' gives the label away. If it is not known before the label is, set"
                f" ignore={name}."
            )
        if numeric and (code := _sentinel(values[chunks.some(np.arange(len(values)), 20)])):
            yield (
                f"in column '{name}', {code} lies apart from all other values. If it means missing,"
                f" set missing={name}:{code}."
            )


def _is_identifier(name: str, values: Array) -> bool:
    """Whole numbers under a name that says so, or that are all different and close together."""
    values = values[~np.isnan(values)]
    distinct = len(np.unique(values))
    if len(values) < 10 or (values % 1).any():
        return False
    if is_personal(name):
        return distinct >= 10 or values.max() >= 2**24
    return distinct == len(values) >= 30 and bool(
        np.ptp(values) < 3 * distinct or (np.diff(values) > 0).all()
    )


def _gives_away(values: Array, kinds: Array) -> bool:
    """Whether a column's value, its being filled, or a few thresholds tell nearly every label."""
    if len(kinds) < 20 or np.bincount(kinds).max() > 0.95 * len(kinds):
        return False
    cases = np.unique(values, return_inverse=True)[1]
    for keys in (cases, np.isnan(values).astype(int)):
        if keys.max() < len(kinds) / 5:
            pairs, counts = np.unique(np.c_[keys, kinds], axis=0, return_counts=True)
            most = np.maximum.reduceat(counts, np.unique(pairs[:, 0], return_index=True)[1])
            if most.sum() >= 0.99 * len(kinds):
                return True
    if np.isnan(values).any() or cases.max() < len(kinds) / 5:
        return False
    order = np.lexsort((np.arange(len(kinds)) * 7919 % 101, values))
    changes, steps = np.flatnonzero(np.diff(kinds[order])), np.diff(values[order])
    few = len(changes) < len(set(kinds.tolist())) + len(kinds) // 500
    # In a small sample a good measurement parts the classes by chance, but leaves no wide gap.
    return few and bool(len(kinds) >= 200 or steps[changes].sum() > 0.5 * steps.sum())


def _sentinel(values: Array) -> str:
    """A usual code at either end, beyond a gap as wide as the middle half of the other values."""
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    for end, inner in ((0, 1), (-1, -2)) if len(levels) >= 10 else ():
        code, rest = f"{levels[end]:g}", values[~np.isnan(values) & (values != levels[end])]
        if _CODE.fullmatch(code) and np.isinf(bounds(values[:, None])[0][0]):  # else it is wild
            low, high = np.quantile(rest, [0.25, 0.75])
            gap = abs(levels[inner] - levels[end])
            if gap > (1 if counts[end] > 2 else 3) * (high - low) and gap > 3 * np.median(
                np.diff(levels)
            ):
                return code
    return ""


# ---- Between sites ----


def _alike(classes: list[str]) -> Iterator[str]:
    """Labels that differ in accents or punctuation, or by a slip of one letter."""
    seen: dict[str, str] = {}
    for label in classes:
        plain = unicodedata.normalize("NFKD", label).casefold()
        letters = re.sub(r"[^\w+\-.]|_|(?<=[a-z])[-.](?=[a-z])|(?<=\.\d)0+$", "", plain)
        long = len(letters) >= 6 and letters.isalpha()
        slips = {letters[:at] + letters[at + 1 :] for at in range(1, len(letters)) if long}
        # Classes such as grade A and grade B differ only in their last letter.
        keys = (
            {letters} | (slips - {letters[:-1]}) | {letters.removesuffix("s") if long else letters}
        )
        if twin := next((seen[key] for key in sorted(keys) if key in seen), None):
            yield (
                f"The labels '{twin}' and '{label}' nearly match. If they are one class, use one"
                " spelling."
            )
        seen |= dict.fromkeys(keys, label)


def _tables(sites: Mapping[str, Samples]) -> Iterator[dict[str, Column]]:
    found: dict[str, dict[str, Column]] = defaultdict(dict)
    for name, site in sites.items():
        for modality, column in site.columns.items():
            if column.dense and column.shape().flexible:
                found[modality][name] = column
    return (columns for columns in found.values() if len(columns) > 1)


def _absent(sites: Mapping[str, Samples]) -> Iterator[str]:
    for columns in _tables(sites):
        held: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for site, column in columns.items():
            for channel in column.channels:
                held[tables.column_of(channel)][site].add(tables.category_of(channel))
        partial = [name for name, holders in held.items() if len(holders) < len(columns)]
        for name in partial[:50]:
            lacking = [site for site in columns if site not in held[name]]
            like = get_close_matches(name, [c for c in partial if lacking[0] in held[c]], 1)
            yield (
                f"Column '{name}' is empty or absent at {_listed(lacking)}, and counts as missing"
                f" there.{f' If {like[0]!r} is the same, give both one name.' if like else ''}"
            )
        for name, holders in held.items():
            counts = Counter(category for own in holders.values() for category in own)
            for site, own in holders.items():
                if len(holders) > 1 and len(own) > 1 and all(counts[each] == 1 for each in own):
                    yield (
                        f"In column '{name}', no other site has any of the categories of '{site}',"
                        f" such as '{max(own)}'. Use the same words everywhere."
                    )
                    break


def _apart(sites: Mapping[str, Samples]) -> Iterator[str]:
    """A change of units too small for the frame to see still moves a column's whole range."""
    for columns in _tables(sites):
        spans: dict[tuple[str, tuple[str, ...]], dict[str, Array]] = defaultdict(dict)
        for site, column in columns.items():
            some = column.values[chunks.some(np.arange(len(column.values)), _ROWS)]
            for channel, values in zip(column.channels, some.T, strict=True):
                if len(known := values[~np.isnan(values)]) >= 20 and not tables.category_of(
                    channel
                ):
                    spans[channel, tuple(sites[site].classes)][site] = np.quantile(
                        known, [0.05, 0.95]
                    )
        for (channel, _), own in spans.items():
            ends, names = np.array(list(own.values())), list(own)
            order = np.argsort(ends.sum(axis=1), kind="stable")
            low, high = ends[order[len(order) // 2]]
            odd = np.flatnonzero((ends[:, 1] < low) | (ends[:, 0] > high))
            if len(odd) and ends.max() - ends.min() != 1 and not is_personal(channel):
                yield (
                    f"Column '{channel}' runs from {ends[odd[0], 0]:.4g} to {ends[odd[0], 1]:.4g}"
                    f" at '{names[odd[0]]}', and from {low:.4g} to {high:.4g} at"
                    f" '{names[order[len(order) // 2]]}'. Check its scale and units, and 'missing'."
                )


def _codings(sites: Mapping[str, Samples]) -> Iterator[str]:
    """Two answers that are 0 and 1 at one site, and 1 and 2 at another."""
    for columns in _tables(sites):
        codes: dict[str, dict[str, str]] = defaultdict(dict)
        for site, column in columns.items():
            for channel, values in zip(column.channels, column.values[:2000].T, strict=True):
                levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
                if len(levels) == 2 and counts.sum() >= 20 and not (levels % 1).any():
                    codes[channel].setdefault(f"{levels[0]:g} or {levels[1]:g}", site)
                elif len(levels) > 2:
                    codes[channel][""] = site
        for channel, found in codes.items():
            if len(found) > 1 and "" not in found:
                both = ", and ".join(f"{pair} at '{site}'" for pair, site in found.items())
                yield f"Column '{channel}' is {both}. Use the same codes everywhere."


def _unlike(sites: Mapping[str, Samples]) -> Iterator[str]:
    holders = Counter(modality for site in sites.values() for modality in site.columns)
    for name, site in sites.items() if len(sites) > 1 else ():
        if all(holders[modality] == 1 for modality in site.columns):
            yield (
                f"No other site has a modality of '{name}', such as '{min(site.columns)}', so it"
                " can learn nothing from them. Give a sensor or a column one name everywhere."
            )
    for modality in holders:
        own = {name: s.columns[modality] for name, s in sites.items() if modality in s.columns}
        units = {column.unit: name for name, column in own.items() if column.unit}
        if len(units) > 1:
            both = " and ".join(f"in {unit} at '{name}'" for unit, name in units.items())
            yield f"'{modality}' is {both}. Export it in one unit."


def _listed(sites: list[str]) -> str:
    return ", ".join(map(repr, sites[:3])) + f" and {len(sites) - 3} more" * (len(sites) > 3)


def _leaks(sites: Mapping[str, Samples]) -> Iterator[Problem]:
    """A doubt for each site with test samples that another site trains on."""
    sites = {
        name: site
        for name, site in sites.items()
        if len(sites) > 1 and any(c.kind not in ("text", "table") for c in site.columns.values())
    }
    trained = {
        site.digests[row]: (name, row)
        for name, site in sites.items()
        for row in site.train_rows.tolist()
    }
    for name, site in sites.items():
        twins = {row: trained.get(site.digests[row]) for row in site.test_rows.tolist()}
        if leaks := [(row, *twin) for row, twin in twins.items() if twin and twin[0] != name]:
            row, other, other_row = leaks[0]
            yield Problem.doubting(
                site.where(row),
                f"this test sample is a duplicate of {sites[other].where(other_row)}, which another"
                f" site trains on ({len(leaks)} such samples). Scores may flatter.",
            )
