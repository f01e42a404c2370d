"""A site's whole model, and its folder: JSON for the structure, safetensors for the arrays."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import safetensors.numpy
from pydantic import Field

from fedsift.common import chunks, files
from fedsift.common.records import Array, Finite, Record
from fedsift.common.references import is_reference
from fedsift.data.samples import Column, Samples
from fedsift.errors import UserError
from fedsift.maths.labelling import SMOOTHING
from fedsift.models.card import card_text
from fedsift.models.discriminant import Discriminant
from fedsift.models.encoders import Encoder, Parts, encoders, uses_embeddings
from fedsift.models.familiar import Familiar
from fedsift.models.fusion import Evidence, Forest, Linear, Weighted
from fedsift.models.inputs import Inputs
from fedsift.models.sift import Blend, Posterior
from fedsift.values import Moments, Plan, Pooled, Reading, Schema, Shape

Fusion = Blend | Weighted | Linear | Forest
CLOSE = 0.4
"""A lead that narrow numbers could overturn. They move a probability by up to about 0.15."""


class Experts(Record):
    """What weighted fusion has for one modality, beside its encoder."""

    head_start: Discriminant | None
    own: Discriminant

    def logits(self, inputs: Inputs, modality: str, rows: Array) -> Array:
        """(samples, 2, classes). With no head start, the own model stands in."""
        labels, start = inputs.schema.labelling, self.head_start
        own = self.own.scores(inputs.embeddings(modality)[rows], labels)
        return np.stack(
            [start.scores(inputs.features(modality)[rows], labels) if start else own, own], 1
        )


def expert_logits(experts: Mapping[str, Experts | Posterior], inputs: Inputs, rows: Array) -> Array:
    """(samples, modalities, experts, classes)"""
    return np.stack([each.logits(inputs, name, rows) for name, each in experts.items()], axis=1)


def gather(
    used: Sequence[Encoder], weights: Parts, inputs: Inputs, rows: Array, experts: Array | None
) -> Evidence:
    """Each encoder's logits for these rows, and beside it the `expert_logits`, if any."""
    logits = np.zeros((len(rows), len(used), len(inputs.schema.classes)), "f4")
    for index, encoder in enumerate(used) if len(rows) else ():
        logits[:, index] = encoder.logits(weights, inputs, rows)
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
    experts: dict[str, Experts | Posterior]
    fusion: Annotated[Fusion, Field(discriminator="kind")]
    pooled: dict[str, list[Pooled]] = {}
    advice: dict[str, float] = {}
    """For fitting it to other data: the sums behind it, one for each group, and how to use them."""
    familiar: dict[str, Familiar] = {}
    counts: list[int] = []
    """The site's labelled samples of each class, and last of all. Formats 1 and 2 have neither."""

    @property
    def prior(self) -> Array | None:
        """The class shares that its probabilities assume, as logits, if it knows them."""
        if isinstance(self.fusion, Blend | Weighted):
            return self.fusion.prior
        if self.plan.prior == "uniform" and any(self.counts):
            return np.zeros(len(self.schema_.classes))
        if not any(self.counts):
            return None
        *counts, samples = np.add(self.counts, SMOOTHING)
        return self.schema_.labelling.logits(np.array(counts) / (samples + SMOOTHING))

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: self.schema_.modalities[name] for name in self.modalities}

    def inputs(self, samples: Samples) -> Inputs:
        return Inputs(samples, self.schema_, self.reading, self.scales)

    def no_samples(self) -> Inputs:
        columns = {
            name: Column(shape.kind, np.full(0, None)) for name, shape in self.shapes.items()
        }
        return self.inputs(Samples("", [], [], columns))

    def answers(self, inputs: Inputs, rows: Array) -> Array:
        """The probabilities, with close calls on images made again in 32 bits.

        So no processor's narrow numbers tip them, and an exported model agrees.
        """
        found = self.probabilities(inputs, rows)
        lead = self.schema_.labelling.lead
        if self._rounds_images() and len(close := np.flatnonzero(lead(found) < CLOSE)):
            samples = inputs.samples.take(rows[close], keep_empty=True)
            reading = inputs.reading.but(precision="float32")
            exact = replace(inputs, samples=samples, reading=reading)
            found[close] = self.probabilities(exact, np.arange(len(close)))
        return found

    def _rounds_images(self) -> bool:
        """A user's factory is left out, since it would be called for a second module."""
        reading, plan = self.reading, self.plan
        images = (name for name, shape in self.shapes.items() if shape.kind == "image")
        return (
            reading.precision == "auto"
            and any(uses_embeddings(plan, self.schema_, name) for name in images)
            and not (reading.legacy or is_reference(reading.embedders["image"]))
        )

    def probabilities(self, inputs: Inputs, rows: Array) -> Array:
        used = encoders(self.plan, self.schema_, self.modalities, self.round)
        found = []
        for batch in chunks.batches(len(rows), len(used) * len(self.schema_.classes)):
            experts = expert_logits(self.experts, inputs, rows[batch]) if self.experts else None
            evidence = gather(used, self.weights, inputs, rows[batch], experts)
            found.append(self.fusion.combine(self.fusion.inputs(evidence)))
        return np.concatenate(found)

    def save(self, folder: Path, remarks: Sequence[str] = ()) -> None:
        """The JSON names its arrays' file and is written last, so a crash leaves a whole model."""
        arrays: dict[str, Array] = {}
        keys: dict[int, str] = {}

        def plain(value: Any) -> Any:
            if isinstance(value, Record):
                return dict(value)
            key = keys.setdefault(id(value), str(len(arrays)))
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
        self.write_card(folder, remarks)

    def write_card(self, folder: Path, remarks: Sequence[str]) -> None:
        text = card_text(self.schema_.classes, self.counts[:-1], self.shapes, self.reading, remarks)
        files.write(folder / "model-card.md", text)

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = folder / "model.json"
        if not path.is_file():
            raise UserError(f"{folder} has no model.json. Give a folder like OUT/sites/NAME/model.")
        tried = None
        while (text := path.read_bytes()) != tried:  # it may be replaced while it is being read
            with suppress(ValueError, KeyError, TypeError, OSError, safetensors.SafetensorError):
                about = json.loads(tried := text)
                files.check_format(path, about["format"], files.RECORD_FORMAT)
                arrays = safetensors.numpy.load((folder / Path(about["weights"]).name).read_bytes())
                return cls.model_validate(_with_arrays(about["model"], arrays))
        raise UserError(f"The model in {folder} is damaged. Copy the whole folder again.")


_ARRAY = None
"""Leads the two-item list that stands for an array. No other list in a model starts with null."""


def _with_arrays(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item, arrays) for key, item in value.items()}
    if isinstance(value, list):
        is_array = value[:1] == [_ARRAY]
        return arrays[value[1]] if is_array else [_with_arrays(item, arrays) for item in value]
    return value
