"""Using a site's model on new data."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsift import schema, tables
from fedsift.data import checks
from fedsift.data.forms import read_site
from fedsift.data.samples import Column, Media, Samples
from fedsift.data.sheet import Sheet
from fedsift.data.table import table_with
from fedsift.errors import UserError
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.protocol import Reading, Shape
from fedsift.records import Array


@dataclass(frozen=True)
class Predictions:
    samples: list[str]
    labels: list[str]
    """The predicted class; with several labels per sample, the classes joined by '|'."""
    probabilities: Array
    """(samples, classes), in the order of `Predictor.classes`."""
    notes: list[str]
    """What in the data was not used."""


class Predictor:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._model = Model.open(Path(path))
        self.classes = self._model.schema_.classes
        self.modalities = self._model.modalities

    def predict(self, data: str | os.PathLike[str] | Mapping[str, Any]) -> Predictions:
        """Answer for every sample, in order. Any modality may be missing, but not all.

        `data` is a path to one site's data, labels optional; or a mapping from modality to an
        array or data frame, or to a list of texts or of file paths.
        """
        model = self._model
        if isinstance(data, Mapping):
            samples = self._from_memory(data)
        else:
            samples = read_site(Path(data), model.reading, model.shapes)
        samples = conformed(samples, model)
        inputs = Inputs(samples, model.schema_, model.reading, model.scales)
        try:
            probabilities = model.probabilities(inputs, np.arange(len(samples)))
        except UserError:
            checks.refuse(checks.undecodable(samples))  # to say which file it was
            raise
        decisions = model.fusion.decide(probabilities)
        labels = ["|".join(self.classes[i] for i in np.flatnonzero(row)) for row in decisions]
        return Predictions([*samples.ids], labels, probabilities, [*map(str, samples.problems)])

    def _from_memory(self, data: Mapping[str, Any]) -> Samples:
        columns, problems, reading = {}, [], self._model.reading
        for name in set(data) & set(self.modalities):
            kind, values = self._model.schema_.modalities[name].kind, data[name]
            if kind == "table" and _needs_reading(values, self._model.shapes[name], reading):
                sheet = Sheet(Path(name), reading, text=values.to_csv(index_label="(row)"))
                if table := table_with(sheet, self._model.shapes[name].channels):
                    columns[name] = table
                problems += sheet.problems
            elif kind in ("signal", "table"):
                names = [str(title).casefold() for title in getattr(values, "columns", ())]
                if np.ndim(values) not in (2, 3):
                    raise UserError(f"'{name}' must be (n, time, channels) or (n, features).")
                columns[name] = Column.of_array(np.asarray(values), names)
            elif isinstance(values, str):
                raise UserError(f"'{name}' must be a list with one entry per sample.")
            elif kind == "text":
                columns[name] = Column.of_items(kind, [value or None for value in values])
            else:
                columns[name] = Column.of_items(
                    kind, [Media.of(Path(v), reading) if v else None for v in values]
                )
        count, *others = {len(column.values) for column in columns.values()} or {0}
        if others:
            raise UserError("Every modality needs one entry per sample; use None or NaN for a gap.")
        samples = Samples(
            "data", [str(row) for row in range(count)], [()] * count, columns, problems=problems
        )
        for name in sorted(set(data) - set(columns)):
            samples = samples.noting(f"the model does not use '{name}'.")
        return samples


def _needs_reading(values: Any, shape: Shape, reading: Reading) -> bool:
    """Whether it is a data frame whose words, categories or codes are read as a file's are."""
    if not (hasattr(values, "to_csv") and hasattr(values, "columns") and shape.flexible):
        return False
    worded = any(dtype.kind not in "fiub" for dtype in values.dtypes)
    return worded or any(map(tables.category_of, shape.channels)) or bool(reading.missing)


def conformed(samples: Samples, model: Model) -> Samples:
    """The modalities that the model knows, after checking that they have its shapes."""
    columns = {}
    for name, column in samples.columns.items():
        if name not in model.modalities:
            samples = samples.noting(f"the model does not use '{name}'.")
        elif column.present.any():
            expected = model.schema_.modalities[name]
            if column.kind == expected.kind == "table" and expected.named:
                column, note = _in_order(column, expected)
                samples = samples.noting(note) if note else samples
            if cause := schema.mismatch(column.shape(), expected.but(embedder="", width=0)):
                raise UserError(f"{samples.source}: '{name}' does not fit the model: {cause}.")
            columns[name] = column
    checks.refuse(samples.problems)
    if not columns:
        wanted = ", ".join(model.modalities)
        raise UserError(f"{samples.source} has no sample with any of: {wanted}. Add one.")
    samples = replace(samples, columns=columns)
    checks.refuse(checks.readable(samples))
    return samples


def _in_order(table: Column, shape: Shape) -> tuple[Column, str]:
    """The table with the model's columns, and what the caller should know about that."""
    names = shape.channels
    if not table.shape().named:
        fits = len(table.channels) == len(names)
        note = f"the table's columns have no names, and are taken to be {', '.join(names)}."
        return replace(table, channels=names if fits else table.channels), note
    own, wanted = (tables.by_column(each).keys() for each in (table.channels, names))
    if not own & wanted:
        raise UserError(f"The table has none of the model's columns: {', '.join(wanted)}.")
    odd = ", ".join(sorted(own ^ wanted))
    return table.aligned(shape), odd and f"empty or unknown columns are not used: {odd}."
