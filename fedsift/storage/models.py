"""A model's folder: JSON for the structure, safetensors for the arrays, and a card."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fedsift.common import files
from fedsift.common.records import Array, Record
from fedsift.errors import UserError
from fedsift.models.card import card_text
from fedsift.models.model import Model
from fedsift.storage import formats, migrations

_ARRAY = None
"""Leads the two-item list that stands for an array. No other list in a model starts with null."""
_DAMAGE = (ValueError, KeyError, TypeError, OSError, safetensors.SafetensorError)


def save_model(model: Model, folder: Path, remarks: Sequence[str] = ()) -> None:
    """Write the model. Its JSON names the arrays' file and comes last, so a crash spoils none."""
    arrays: dict[str, Array] = {}
    keys: dict[int, str] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Record):
            return dict(value)
        key = keys.setdefault(id(value), str(len(arrays)))  # a shared array is stored once
        arrays[key] = np.array(value, order="C")
        return [_ARRAY, key]

    structure = json.loads(json.dumps(model, default=plain))
    blob = safetensors.numpy.save(arrays)
    name = f"weights-{hashlib.sha256(blob).hexdigest()[:12]}.safetensors"
    files.write(folder / name, blob)
    manifest = {"format": formats.FORMAT, "weights": name, "model": structure}
    files.write(folder / "model.json", json.dumps(manifest))
    for outdated in set(folder.glob("weights-*.safetensors")) - {folder / name}:
        outdated.unlink()
    write_card(model, folder, remarks)


def write_card(model: Model, folder: Path, remarks: Sequence[str]) -> None:
    files.write(folder / "model-card.md", card_text(model, remarks))


def open_model(folder: Path) -> Model:
    path = folder / "model.json"
    if not path.is_file():
        raise UserError(f"{folder} has no model.json. Give a folder like OUT/sites/NAME/model.")
    tried = None
    while (text := path.read_bytes()) != tried:  # it may be replaced while it is being read
        tried = text
        with suppress(*_DAMAGE):
            manifest = json.loads(text)
            formats.check(path, manifest["format"])
            arrays = safetensors.numpy.load((folder / Path(manifest["weights"]).name).read_bytes())
            content = _with_arrays(manifest["model"], arrays)
            return Model.model_validate(migrations.upgraded("Model", content, manifest["format"]))
    raise UserError(f"The model in {folder} is damaged. Copy the whole folder again.")


def _with_arrays(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item, arrays) for key, item in value.items()}
    if isinstance(value, list) and value[:1] == [_ARRAY]:
        return arrays[value[1]]
    if isinstance(value, list):
        return [_with_arrays(item, arrays) for item in value]
    return value
