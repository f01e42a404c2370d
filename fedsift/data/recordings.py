"""Continuous recordings, cut into windows that span no change of label and no gap in time."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift import limits
from fedsift.data.samples import Column, Labels, Problem, Samples, fill_gaps
from fedsift.data.sheet import TIME, Sheet, read_sheet
from fedsift.errors import UserError
from fedsift.protocol import Reading
from fedsift.records import Array

GAP = 5
"""A step in time this many times the usual one is a break in the recording."""

_RESERVED = {"label", "split", "group", *TIME}


def read_recordings(source: Path, files: list[Path], reading: Reading) -> Samples:
    channels: dict[str, list[str]] = {}
    windows: list[dict[str, Array]] = []
    ids, places, labels, sides, groups, starts, problems = [], [], [], [], [], [], []
    clock, held, has_labels = 0, 0, False
    for file in files:
        sheet = read_sheet(file, reading.ignore)
        signals = {}
        for name, names in _modalities(sheet).items():
            if channels.setdefault(name, names) != names:
                raise UserError(f"{file} has the columns {names}; others have {channels[name]}.")
            signals[name] = np.array([*map(sheet.numbers, names)], "f4").T
        row_labels, test = sheet.labels(reading.multi_label), sheet.test()
        has_labels |= "label" in sheet.cells
        _check_spelling(sheet, row_labels)
        rows = list(_window_starts(sheet, row_labels, test, reading))
        held += 4 * len(rows) * reading.window * sum(s.shape[1] for s in signals.values())
        if held > limits.ARRAY_BYTES:
            raise UserError(f"{source}: its windows are over the limit of 4 GiB. Raise 'stride'.")
        for row in rows:
            cuts = {name: signal[row : row + reading.window] for name, signal in signals.items()}
            windows.append({m: fill_gaps(c) for m, c in cuts.items() if not np.isnan(c).all()})
            ids.append(
                f"{file.name if file == source else file.relative_to(source).as_posix()}:{row}"
            )
            places.append(sheet.where(row))
            labels.append(row_labels[row])
            sides.append(None if test is None else test[row])
            groups.append(sheet.cells["group"][row] if "group" in sheet.cells else "")
            starts.append(clock + row)
        clock += len(sheet.lines)
        problems += sheet.problems
    if not windows and not any(problem.fatal for problem in problems):
        raise UserError(
            f"{source}: no stretch with one label is {reading.window} rows long. Set a smaller"
            " 'window'; or, if each row is a sample, name the file samples.csv."
        )
    if None in sides and len(set(sides)) > 1:
        problems.append(
            Problem(str(source), "only some recordings have a split. Give all or none.")
        )
    return Samples(
        source=str(source),
        ids=ids,
        places=places,
        labels=labels,
        columns={
            name: Column.of_items(
                "signal", [window.get(name) for window in windows], channels[name]
            )
            for name in sorted(channels)
            if any(name in window for window in windows)
        },
        test=None if None in sides else np.array(sides, bool),
        groups=groups if any(groups) else None,
        spans=np.array(starts, int)[:, None] + [0, reading.window],
        multi_label=reading.multi_label and has_labels,
        problems=problems,
    )


def _modalities(sheet: Sheet) -> dict[str, list[str]]:
    """Channel columns by what stands before their last underscore."""
    found = defaultdict(list)
    for name in sorted(set(sheet.cells) - _RESERVED):
        if not sheet.is_numeric(name):
            cause = f"column '{name}' is not numbers, so it is no channel and is left out."
            sheet.problems.append(Problem(str(sheet.path), cause, fatal=False))
            continue
        spelled = re.sub(r"[ \-]+", "_", name)
        sheet.cells[spelled] = sheet.cells.pop(name)
        found[spelled.rpartition("_")[0] or spelled].append(spelled)
    if not found:
        raise UserError(
            f"{sheet.path} has no channels. Add columns such as acc_x, acc_y; or, if each row is"
            " a sample, name the file samples.csv."
        )
    return {name: sorted(names) for name, names in found.items()}


def _check_spelling(sheet: Sheet, labels: list[Labels]) -> None:
    """A slip in a few rows makes no window of its own, so no later check would see it."""
    usual: dict[str, Labels] = {}
    for label, _ in Counter(labels).most_common():
        letters = unicodedata.normalize("NFKC", "|".join(label)).casefold().rstrip(".")
        if (known := usual.setdefault("".join(letters.split()), label)) != label:
            cause = (
                f"the label '{'|'.join(label)}' is elsewhere '{'|'.join(known)}'. Use one spelling."
            )
            sheet.complain(labels.index(label), cause)


def _window_starts(
    sheet: Sheet, labels: list[Labels], test: Array | None, reading: Reading
) -> Iterator[int]:
    count = len(labels)
    breaks = {0, count, *_time_gaps(sheet)}
    for values in (labels, sheet.cells.get("group", []), [] if test is None else test.tolist()):
        breaks |= {row for row, (a, b) in enumerate(pairwise(values), 1) if a != b}
    short = 0
    for start, end in pairwise(sorted(breaks)):
        short += end - start if end - start < reading.window else 0
        yield from range(start, end - reading.window + 1, reading.stride)
    if short:
        cause = f"{short} rows lie in stretches shorter than a window and are left out."
        sheet.problems.append(Problem(str(sheet.path), cause, fatal=False))


def _time_gaps(sheet: Sheet) -> list[int]:
    name = next((n for n in TIME if any(sheet.cells.get(n, ()))), None)
    if name is None:
        return []
    text = pd.Series(sheet.cells[name], dtype=object).str.replace(",", ".")
    time = pd.to_numeric(text, errors="coerce").replace([np.inf, -np.inf], np.nan)
    if time.isna().mean() > 0.5:
        # Read the wrong way round, day-first or month-first dates leap a month at midnight.
        parse = partial(pd.to_datetime, text, errors="coerce", format="mixed", utc=True)
        dates = min(parse(), parse(dayfirst=True), key=lambda read: read.diff().abs().sum())
        time = (dates - dates.min()).dt.total_seconds()
    for row in np.flatnonzero(time.isna() & (text != "")).tolist():
        sheet.complain(row, f"'{text[row]}' is not a time. Write seconds, or 2026-01-31 12:00:00.")
    steps = np.nan_to_num(np.diff(np.array(time.ffill(), "f8")))
    if (steps < 0).sum() > (steps > 0).sum():
        sheet.complain(int((steps < 0).argmax()) + 1, "time runs backwards. Sort the rows by time.")
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
    return [int(row) + 1 for row in np.flatnonzero((steps > GAP * usual) | (steps < 0))]
