"""What a program gives to `Site.add`, checked and brought into the form in which it is kept."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.records import Array
from fedsift.data.reading import objects
from fedsift.data.reading.arrays import as_text
from fedsift.data.reading.memory import read_memory
from fedsift.errors import UserError
from fedsift.inference.predictor import conformed, reading_of
from fedsift.models.model import Model
from fedsift.storage.samples import Batch

_ROLES = ("label", "group")


def batch_of(data: Any, labels: Any, model: Model | None) -> Batch:
    data = objects.rows_as_frame(data)
    is_frame = isinstance(data, pd.DataFrame)
    is_tabular = model is not None and any(
        shape.flexible or not shape.channels for shape in model.shapes.values()
    )
    if isinstance(data, Mapping) and is_tabular:
        data, is_frame = objects.columns_as_frame(dict(data)), True
    if is_frame and (is_tabular or model is None):
        return _table(data, labels, model)
    if is_tabular:
        raise UserError("The model reads named columns. Give a data frame, or a row as a dict.")

    roles = {}
    if isinstance(data, Mapping):
        roles = {name: data[name] for name in _ROLES if name in data}
        data = {name: values for name, values in data.items() if name not in _ROLES}
    elif is_frame and "label" in data:
        raise UserError("Give a recording for each label, as in add(recording, label='walk').")
    arrays = _read_by(model, data) if model else _plain_arrays(data)
    count = len(next(iter(arrays.values())))
    roles["label"] = roles.get("label") if labels is None else labels
    return arrays | {name: label_texts(values, count) for name, values in roles.items()}


def label_texts(labels: Any, count: int) -> Array:
    """One text for each of so many samples. It is empty for a sample without a label."""
    values = [labels] * count if np.ndim(labels) == 0 else list(labels)
    if len(values) != count:
        raise UserError(
            f"There are {len(values)} labels for {count} samples. Give one, or one each."
        )
    if not all(map(pd.api.types.is_scalar, values)):
        raise UserError("A label is one word or number. Write several as 'a|b'.")
    return np.array(["" if pd.isna(value) else as_text(value) for value in values], str)


def _table(frame: pd.DataFrame, labels: Any, model: Model | None) -> pd.DataFrame:
    if frame.empty:
        raise UserError("The data frame has no samples.")
    titles = ["label", *(model.reading.label_column if model else ())]
    named = [title for title in frame if str(title).casefold() in map(str.casefold, titles)]
    if labels is None and named:
        labels = frame[named[0]]
    frame = frame.drop(columns=named)
    if model:
        conformed(read_memory(frame, reading_of(model), model.expected()), model)
    return frame.assign(label=label_texts(labels, len(frame)))


def _read_by(model: Model, data: Any) -> dict[str, Array]:
    """As the model reads them: a recording is cut into its windows."""
    samples = conformed(read_memory(data, reading_of(model), model.expected()), model)
    if not all(column.dense for column in samples.columns.values()):
        raise UserError("A site keeps signals of one length. Resample these to that.")
    return {name: column.values for name, column in samples.columns.items()}


def _plain_arrays(data: Any) -> dict[str, Array]:
    if not (isinstance(data, Mapping) and data):
        raise UserError(
            "With no model yet, give a data frame, or a dict with an array for each modality, as in"
            " {'acc': windows}."
        )
    arrays = {}
    for name, values in data.items():
        try:
            arrays[str(name)] = np.asarray(values, "f4")
        except (TypeError, ValueError):
            raise UserError(f"'{name}' must be numbers, with every sample in one shape.") from None
        if arrays[str(name)].ndim not in (2, 3) or not (np.abs(np.nan_to_num(values)) < 1e14).all():
            raise UserError(f"'{name}' must be finite, and (n, time, channels) or (n, columns).")
    if len({len(array) for array in arrays.values()}) > 1:
        raise UserError("Every modality needs one entry per sample. A gap is NaN.")
    return arrays
