"""`samples.csv`: a row per sample, whose columns hold file paths, text, numbers or categories."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedsift import limits
from fedsift.data.formats.dicom import patients
from fedsift.data.formats.names import is_named, normal
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.links import Links
from fedsift.data.reading.roles import held_out, read_roles
from fedsift.data.reading.table import read_table, table_with, what_it_holds
from fedsift.data.samples import Column, Numbered, Samples
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import Shape

_NAMING = ("id", "sample")


def read_listing(sheet: Sheet, known: Mapping[str, Shape] | None) -> Samples:
    """`known` are a model's modalities. With them, nothing is guessed."""
    path, reading = sheet.path, sheet.reading
    if len(sheet) > limits.SAMPLES:
        raise UserError(f"{path} has {len(sheet)} samples; the limit is {limits.SAMPLES}.")
    roles = read_roles(sheet)
    names = sorted(set(sheet.names) - roles.columns)
    columns = _guessed(sheet, names) if known is None else _as_known(sheet, names, known)
    if not columns and known is None:
        notes = "".join(f"\n{problem}" for problem in sheet.problems[:5])
        raise UserError(f"{path} has no samples. Add rows with file paths, text or numbers.{notes}")
    rows = np.arange(len(sheet))
    return Samples(
        source=str(path),
        ids=_ids(sheet, columns),
        places=Numbered([f"{path}, row "], sheet.lines),
        labels=roles.labels(rows),
        columns=dict(sorted(columns.items())),
        test=held_out(roles.side, reading) if roles.side else None,
        groups=roles.group.tolist() if roles.group else patients(columns.values()),
        multi_label=reading.multi_label and roles.label is not None,
        problems=sheet.problems,
    )


def _guessed(sheet: Sheet, names: list[str]) -> dict[str, Column]:
    links, reading = Links(sheet), sheet.reading
    columns: dict[str, Column] = {}
    held: dict[str, list[str]] = {"numbers": [], "categories": [], "text": [], "nothing": []}
    for name in (name for name in names if name not in _NAMING):
        if not is_named(name, [*reading.text, *reading.categories]) and (kind := links.kind(name)):
            columns[name] = links.column(name, kind, reading.rate)
        else:
            held[what_it_holds(sheet, name)].append(name)
    for name in (name for name in _NAMING if name in names and not reading.legacy):
        if not columns and (kind := links.kind(name)):
            columns[kind] = links.column(name, kind, reading.rate)
    columns |= {name: _text(sheet, name) for name in held["text"]}
    if table := read_table(sheet, held["numbers"], held["categories"]):
        if "table" in columns:
            raise UserError(f"{sheet.path}: 'table' names the numeric columns. Rename that column.")
        columns["table"] = table
    return columns


def _as_known(sheet: Sheet, names: list[str], known: Mapping[str, Shape]) -> dict[str, Column]:
    links, columns, used = Links(sheet), {}, set(_NAMING)
    for modality, shape in known.items():
        naming = [name for name in _NAMING if name in names and modality == shape.kind != "text"]
        if shape.kind == "table" and modality == "table":
            used |= {*shape.channels, *map(tables.column_of, shape.channels)}
            if table := table_with(sheet, shape.channels):
                columns[modality] = table
        elif shape.kind == "text" and modality in names:
            columns[modality] = _text(sheet, modality)
        elif modality in names and shape.kind != "table":
            columns[modality] = links.column(modality, shape.kind, shape.rate)
        elif naming and shape.kind != "table" and links.kind(naming[0]):
            columns[modality] = links.column(naming[0], shape.kind, shape.rate)
    if unused := sorted(set(names) - used - set(columns)):
        sheet.note(f"the model does not use {', '.join(map(repr, unused))}.")
    return columns


def _text(sheet: Sheet, name: str) -> Column:
    words = sheet.words(name)
    return Column.of_items("text", words.spread([normal(text) or None for text in words.texts]))


def _ids(sheet: Sheet, columns: Mapping[str, Column]) -> Sequence[str]:
    """A sample with an empty id is named by its row, in words, so that it passes for no other."""
    files = [name for name, column in columns.items() if column.kind not in ("text", "table")]
    named = [name for name in (*_NAMING, *sorted(files)) if name in sheet.names]
    whole = [name for name in named if all(sheet.words(name).texts)]
    for name in whole or [name for name in named if name in _NAMING and sheet.words(name).filled]:
        words = sheet.words(name)
        ids = words.spread([text.replace("\\", "/") for text in words.texts])
        return (
            ids
            if whole
            else [each or f"(row {n})" for each, n in zip(ids, sheet.lines, strict=True)]
        )
    return Numbered([""], np.arange(len(sheet)))
