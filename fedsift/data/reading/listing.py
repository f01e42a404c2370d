"""Sheets with a row per sample, whose columns hold file paths, text, numbers or categories."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.columns import Column, Media
from fedsift.data.formats.cells import MISSING, Words
from fedsift.data.formats.dicom import patients
from fedsift.data.formats.links import Links
from fedsift.data.formats.names import normal
from fedsift.data.formats.sheet import Sheet
from fedsift.data.numbering import Numbered
from fedsift.data.planning.expected import Expected, plan_for
from fedsift.data.planning.file_names import shared_patients
from fedsift.data.planning.folders import patient_folders, plan_folders
from fedsift.data.planning.layouts import split_of
from fedsift.data.planning.roles import absent_roles
from fedsift.data.planning.tables import plan_table
from fedsift.data.reading.folders import BY_DICOM, roles_of
from fedsift.data.reading.roles import held_out, read_roles
from fedsift.data.reading.signals import signal_column
from fedsift.data.reading.table import read_table, table_with
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.values import Decision, Reading, ReadingPlan, Shape


def read_listings(
    root: Path, files: list[Path], reading: Reading, expected: Expected | None
) -> Samples:
    """Read one sheet, or one for each split. Those are read by the training sheet's plan."""
    files = sorted(files, key=lambda file: split_of(root, file) != "train")
    first = read_listing(Sheet(files[0], reading, dtype="f4"), expected)
    if len(files) == 1:
        return first
    alike = expected or Expected(first.shapes(), plan_for(first.shapes(), first.plan), True)
    parts = [first, *(read_listing(Sheet(file, reading, dtype="f4"), alike) for file in files[1:])]
    names = [file.relative_to(root).as_posix() for file in files]
    samples = Samples.joined(str(root), dict(zip(names, parts, strict=True)))
    if samples.test is not None:
        return samples
    sides = Words.of(np.repeat([split_of(root, file) for file in files], [*map(len, parts)]))
    scored = sides.take(np.flatnonzero(samples.labelled))
    if not {"test", "val"} & set(scored.texts):
        return samples
    split = Decision(role="split", name="each sheet's name or folder", is_column=False)
    plan = samples.plan.but(decisions=[*samples.plan.decisions, split])
    return replace(samples, test=held_out(sides, reading, scored), plan=plan)


def read_listing(sheet: Sheet, expected: Expected | None) -> Samples:
    """Read a sample from each row."""
    path, reading = sheet.path, sheet.reading
    if len(sheet) > limits.SAMPLES:
        raise UserError(f"{path} has {len(sheet)} samples; the limit is {limits.SAMPLES}.")
    links = Links(sheet)
    plan = plan_table(sheet, links, expected)
    roles = read_roles(sheet, plan, expected)
    if not expected:
        sheet.problems += absent_roles(str(path), plan.decisions, reading)
    shapes = expected.shapes if expected else {}

    columns = {name: _text(sheet, name) for name in plan.columns("text")}
    for decision in plan.having("image", "audio", "signal"):
        columns[decision.modality] = _files(sheet, links, decision, shapes.get(decision.modality))
    if not expected:
        table = read_table(sheet, plan)
    else:
        table = table_with(sheet, shapes["table"].channels) if "table" in shapes else None
        if unknown := [each.name for each in plan.having("unused") if not each.reason]:
            sheet.note(f"the model does not use {', '.join(map(repr, unknown))}.")
    if table and "table" in columns:
        raise UserError(f"{path}: 'table' names the numeric columns. Rename that column.")
    columns |= {"table": table} if table else {}
    if not columns and not expected:
        notes = "".join(f" {problem}" for problem in sheet.problems[:2])
        raise UserError(f"{path} has no samples. Add rows with file paths, text or numbers.{notes}")

    samples = Samples(
        source=str(path),
        ids=_ids(sheet, plan),
        places=Numbered([f"{path}, row "], sheet.lines),
        labels=roles.labels(np.arange(len(sheet))),
        columns=dict(sorted(columns.items())),
        test=held_out(roles.side, reading) if roles.side else None,
        groups=roles.group.tolist() if roles.group else None,
        multi_label=roles.multi_label,
        outcomes=_durations(sheet, plan, expected),
        problems=sheet.problems,
        plan=plan,
    )
    needs_groups = not (roles.group or (expected and not expected.needs_labels))
    return _with_groups_of_files(samples, sheet, bool(expected)) if needs_groups else samples


def _durations(sheet: Sheet, plan: ReadingPlan, expected: Expected | None) -> Array | None:
    name = plan.column("follow-up")
    if not name or (expected and not expected.needs_labels):
        return None
    return sheet.numbers(name).astype("f8")


def _with_groups_of_files(samples: Samples, sheet: Sheet, is_decided: bool) -> Samples:
    """Without a column for it, the group is what the files' DICOM headers or names tell."""
    names = samples.plan.columns("image", "audio", "signal")
    if not names:
        return samples
    reading, named = sheet.reading, None
    cells = _with_slashes(sheet.words(names[0]))
    paths = [PurePosixPath(cell) for cell in cells]
    filled = [path for path in paths if path.name]
    reading = reading.but(folders=patient_folders(filled, reading))
    plans = [samples.plan]
    if reading.folders or "{group}" in reading.file_names:
        plans.append(plan_folders(sheet.path, filled, reading, may_guess=False)[0].but(folders=""))
        levels = ReadingPlan(folders=reading.folders)
        roles, problems = roles_of(sheet.path.parent, filled, levels, reading)
        group_of = dict(zip(filled, roles["group"], strict=True))
        named = [group_of.get(path, "") for path in paths]
        sheet.problems += problems
    groups = patients(samples.columns.values(), named)
    if groups and not named:
        plans.append(ReadingPlan(decisions=[BY_DICOM]))
    elif not (groups or is_decided):
        sheet.problems += shared_patients(str(sheet.path), paths, samples.labels, reading)
    return replace(samples, groups=groups, plan=ReadingPlan.joined(plans))


def _files(sheet: Sheet, links: Links, decision: Decision, shape: Shape | None) -> Column:
    """Read a column of file names as a modality. A file that fails spoils only its rows."""
    name = decision.name
    words = sheet.words(name)
    rows_of = np.split(np.argsort(words.codes), np.cumsum(words.counts)[:-1])

    def complain(code: int, error: UserError) -> None:
        rows = rows_of[code]
        sheet.complain(int(rows.min()), f"'{words.texts[code]}': {error}", rows)

    paths: list[Path | None] = [None] * len(words.texts)
    for code, cell in enumerate(words.texts):
        try:
            paths[code] = None if cell.casefold() in MISSING else links.locate(cell, name)
        except UserError as error:
            complain(code, error)
    if decision.role == "signal":
        column = signal_column(paths, sheet.reading, shape, complain)
        return Column("signal", column.values[words.codes], column.channels, column.rate)
    media = [Media.of(path, sheet.reading) if path else None for path in paths]
    return Column.of_items("image" if decision.role == "image" else "audio", words.spread(media))


def _text(sheet: Sheet, name: str) -> Column:
    words = sheet.words(name)
    return Column.of_items("text", words.spread([normal(text) or None for text in words.texts]))


def _ids(sheet: Sheet, plan: ReadingPlan) -> Sequence[str]:
    """Name the samples by a column of ids, else by a full column of files, else by number."""
    for name in [*plan.columns("id"), *plan.columns("image", "audio", "signal")]:
        if all(sheet.words(name).texts):
            return _with_slashes(sheet.words(name))
    for name in plan.columns("id"):
        if sheet.words(name).filled:
            # An empty id becomes its row in words, so that it passes for no other id.
            cells = zip(_with_slashes(sheet.words(name)), sheet.lines, strict=True)
            return [cell or f"(row {line})" for cell, line in cells]
    return Numbered([""], np.arange(len(sheet)))


def _with_slashes(words: Words) -> list[str]:
    return words.spread([text.replace("\\", "/") for text in words.texts])
