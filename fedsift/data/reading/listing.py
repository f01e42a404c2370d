"""`samples.csv`: a row per sample, whose columns hold file paths, text, numbers or categories."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fedsift import limits
from fedsift.common.words import is_named
from fedsift.data.columns import Column
from fedsift.data.formats.cells import Words
from fedsift.data.formats.dicom import patients
from fedsift.data.formats.names import normal
from fedsift.data.formats.sheet import Sheet
from fedsift.data.numbering import Numbered
from fedsift.data.reading.links import Links
from fedsift.data.reading.roles import held_out, read_roles
from fedsift.data.reading.table import read_table, table_with, what_it_holds
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import Shape

_ID_COLUMNS = ("id", "sample")


def read_listing(sheet: Sheet, known: Mapping[str, Shape] | None) -> Samples:
    """Read a sample from each row. Given a model's modalities as `known`, nothing is guessed."""
    path, reading = sheet.path, sheet.reading
    if len(sheet) > limits.SAMPLES:
        raise UserError(f"{path} has {len(sheet)} samples; the limit is {limits.SAMPLES}.")
    roles = read_roles(sheet)
    names = sorted(set(sheet.names) - roles.columns)
    columns = _guess_columns(sheet, names) if known is None else _known_columns(sheet, names, known)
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


def _guess_columns(sheet: Sheet, names: list[str]) -> dict[str, Column]:
    """Make a modality of each column of files or of text, and one table of all the others."""
    reading = sheet.reading
    links = Links(sheet)
    columns: dict[str, Column] = {}
    holding: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if name in _ID_COLUMNS:
            continue
        declared = is_named(name, [*reading.text, *reading.categories, *reading.numbers])
        if not declared and (kind := links.kind(name)):
            columns[name] = links.column(name, kind, reading.rate)
        else:
            holding[what_it_holds(sheet, name)].append(name)
    for name in _ID_COLUMNS:  # if no other column names files, the ids may
        if name in names and not (columns or reading.legacy) and (kind := links.kind(name)):
            columns[kind] = links.column(name, kind, reading.rate)
    columns |= {name: _text(sheet, name) for name in holding["text"]}
    if table := read_table(sheet, holding):
        if "table" in columns:
            raise UserError(f"{sheet.path}: 'table' names the numeric columns. Rename that column.")
        columns["table"] = table
    return columns


def _known_columns(sheet: Sheet, names: list[str], known: Mapping[str, Shape]) -> dict[str, Column]:
    """Read those of a model's modalities that the listing has."""
    links = Links(sheet)
    id_columns = [name for name in _ID_COLUMNS if name in names]
    columns = {}
    used = set(_ID_COLUMNS)
    for modality, shape in known.items():
        if shape.kind == "table":
            if modality == "table":
                used |= {*shape.channels, *map(tables.column_of, shape.channels)}
                if table := table_with(sheet, shape.channels):
                    columns[modality] = table
        elif shape.kind == "text":
            if modality in names:
                columns[modality] = _text(sheet, modality)
        elif modality in names:
            columns[modality] = links.column(modality, shape.kind, shape.rate)
        elif modality == shape.kind and id_columns and links.kind(id_columns[0]):
            columns[modality] = links.column(id_columns[0], shape.kind, shape.rate)
    if unused := sorted(set(names) - used - set(columns)):
        sheet.note(f"the model does not use {', '.join(map(repr, unused))}.")
    return columns


def _text(sheet: Sheet, name: str) -> Column:
    words = sheet.words(name)
    return Column.of_items("text", words.spread([normal(text) or None for text in words.texts]))


def _ids(sheet: Sheet, columns: Mapping[str, Column]) -> Sequence[str]:
    """Name the samples by a column of ids, else by a full column of files, else by number."""
    files = [name for name, column in columns.items() if column.kind not in ("text", "table")]
    candidates = [name for name in (*_ID_COLUMNS, *sorted(files)) if name in sheet.names]
    for name in candidates:
        if all(sheet.words(name).texts):
            return _with_slashes(sheet.words(name))
    for name in candidates:
        if name in _ID_COLUMNS and sheet.words(name).filled:
            # An empty id becomes its row in words, so that it passes for no other id.
            cells = zip(_with_slashes(sheet.words(name)), sheet.lines, strict=True)
            return [cell or f"(row {line})" for cell, line in cells]
    return Numbered([""], np.arange(len(sheet)))


def _with_slashes(words: Words) -> list[str]:
    return words.spread([text.replace("\\", "/") for text in words.texts])
