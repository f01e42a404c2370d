"""A site's whole model, and its folder: JSON for the structure, safetensors for the arrays."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import safetensors.numpy
from pydantic import Field

from fedsift import files
from fedsift.errors import UserError
from fedsift.models.discriminant import Discriminant
from fedsift.models.encoders import Encoder, Parts, encoders
from fedsift.models.fusion import Evidence, Fusion
from fedsift.models.inputs import Inputs
from fedsift.protocol import Moments, Plan, Reading, Schema
from fedsift.records import Array, Finite, Record


class Experts(Record):
    """What weighted fusion has for one modality, beside its encoder."""

    head_start: Discriminant | None
    own: Discriminant


def expert_logits(experts: dict[str, Experts], inputs: Inputs, rows: Array) -> Array:
    """(samples, modalities, experts, classes). With no head start, the own model stands in."""
    labels, scores = inputs.schema.labelling, []
    for name, each in experts.items():
        own = each.own.scores(inputs.embeddings(name)[rows], labels)
        start = each.head_start
        scores.append([start.scores(inputs.features(name)[rows], labels) if start else own, own])
    return np.moveaxis(np.array(scores), 2, 0)


def gather(
    used: Sequence[Encoder], weights: Parts, inputs: Inputs, rows: Array, experts: Array | None
) -> Evidence:
    """Each encoder's logits for these rows, and beside it the `expert_logits`, if any."""
    logits = np.stack([encoder.logits(weights, inputs, rows) for encoder in used], axis=1)
    logits = np.nan_to_num(logits).clip(-1e3, 1e3)[:, :, None]
    present = [np.any([inputs.present(m)[rows] for m in e.modalities], axis=0) for e in used]
    if experts is not None:
        logits = np.concatenate([logits, experts], axis=2)
    return Evidence(logits, np.stack(present, axis=1))


class Model(Record):
    schema_: Schema
    plan: Plan
    reading: Reading
    round: int
    modalities: list[str]
    scales: dict[str, Moments]
    weights: dict[str, dict[str, Finite]]
    experts: dict[str, Experts]
    fusion: Annotated[Fusion, Field(discriminator="kind")]

    def probabilities(self, inputs: Inputs, rows: Array) -> Array:
        used = encoders(self.plan, self.schema_, self.modalities, self.round)
        experts = expert_logits(self.experts, inputs, rows) if self.experts else None
        evidence = gather(used, self.weights, inputs, rows, experts)
        return self.fusion.combine(self.fusion.inputs(evidence))

    def save(self, folder: Path) -> None:
        """The JSON names its arrays' file and is written last, so a crash leaves a whole model."""
        arrays: dict[str, Array] = {}

        def plain(value: Any) -> Any:
            if isinstance(value, Record):
                return dict(value)
            key = str(len(arrays))
            arrays[key] = np.array(value, order="C")
            return [_ARRAY, key]

        structure = json.loads(json.dumps(self, default=plain))
        blob = safetensors.numpy.save(arrays)
        name = f"weights-{hashlib.sha256(blob).hexdigest()[:12]}.safetensors"
        files.write(folder / name, blob)
        about = {"format": files.RECORD_FORMAT, "weights": name, "model": structure}
        files.write(folder / "model.json", json.dumps(about))
        for old in set(folder.glob("weights-*.safetensors")) - {folder / name}:
            old.unlink()

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = folder / "model.json"
        if not path.is_file():
            raise UserError(f"{folder} has no model.json. Give a folder like OUT/sites/NAME/model.")
        try:
            about = json.loads(path.read_text(encoding="utf-8"))
            files.check_format(path, about["format"], files.RECORD_FORMAT)
            arrays = safetensors.numpy.load_file(folder / Path(about["weights"]).name)
            return cls.model_validate(_with_arrays(about["model"], arrays))
        except (ValueError, KeyError, TypeError, OSError, safetensors.SafetensorError):
            raise UserError(
                f"The model in {folder} is damaged. Copy the whole folder again."
            ) from None


_ARRAY = None
"""Leads the two-item list that stands for an array. No other list in a model starts with null."""


def _with_arrays(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item, arrays) for key, item in value.items()}
    if isinstance(value, list):
        is_array = value[:1] == [_ARRAY]
        return arrays[value[1]] if is_array else [_with_arrays(item, arrays) for item in value]
    return value
