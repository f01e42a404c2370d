"""The middle of a model: experts, each of which gives logits for the samples that it can read."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedsift.common.records import Array, Finite, Record
from fedsift.models import encoders, layers
from fedsift.models.designs import ON_EMBEDDINGS, NetworkDesign, is_head, network_design
from fedsift.models.inputs import Inputs
from fedsift.models.layers import Affine, Layer
from fedsift.models.training import Parts
from fedsift.values import Schema, Training

LARGEST_LOGIT = 1e3
"""An encoder's logits are cut to this, so that one that has diverged does bounded harm."""


class Chain(Record):
    """Layers in a row, on one of the arrays that `Inputs` has for a modality."""

    kind: Literal["chain"] = "chain"
    modality: str
    source: Literal["cells", "columns", "embeddings", "features", "wide"]
    layers: list[Layer]
    weight: float = 1.0

    @property
    def embedded(self) -> list[str]:
        """The modalities whose embedder it needs."""
        return [self.modality]

    def logits(self, inputs: Inputs, rows: Array) -> Array:
        values = getattr(inputs, self.source)(self.modality)[rows]
        return self.weight * layers.apply(self.layers, values)


class TrainedNetwork(Record):
    kind: Literal["network"] = "network"
    design: NetworkDesign
    weights: dict[str, dict[str, Finite]]

    @property
    def embedded(self) -> list[str]:
        blueprints = self.design.blueprints
        return [name for name in blueprints if blueprints[name].architecture in ON_EMBEDDINGS]

    def logits(self, inputs: Inputs, rows: Array) -> Array:
        return encoders.network(self.design).logits(self.weights, inputs, rows)


Experts = list[list[Chain]]
"""The experts beside an encoder. Each is the sum of its chains, and zero if it has none."""


class Branch(Record):
    """What one modality tells the fusion; or all of them together, under a joint encoder."""

    modalities: list[str]
    encoder: Annotated[Chain | TrainedNetwork, Field(discriminator="kind")] | None
    """None if the fusion gives it no weight."""
    experts: Experts = []

    def logits(self, inputs: Inputs, rows: Array) -> Array:
        """(samples, 1 + experts, classes): the encoder's logits, and then each expert's."""
        encoded = np.zeros((len(rows), inputs.score_count), "f4")
        if self.encoder and len(rows):
            encoded[:] = bounded(self.encoder.logits(inputs, rows))
        return np.concatenate([encoded[:, None], expert_logits(self.experts, inputs, rows)], axis=1)


def trained_encoder(
    training: Training, schema: Schema, name: str, weights: Parts
) -> Chain | TrainedNetwork:
    """An encoder with its weights, as a model holds it."""
    if is_head(training, schema, name):
        head = Affine(weight=weights[name]["weight"].T, bias=weights[name]["bias"])
        return Chain(modality=name, source="features", layers=[head])
    design = network_design(training, schema, name)
    return TrainedNetwork(design=design, weights={part: weights[part] for part in design.parts})


def expert_logits(experts: Experts, inputs: Inputs, rows: Array) -> Array:
    """(samples, experts, classes)"""
    logits = np.zeros((len(rows), len(experts), inputs.score_count), "f4")
    for index, chains in enumerate(experts):
        for chain in chains:
            logits[:, index] += chain.logits(inputs, rows)
    return logits


def bounded(logits: Array) -> Array:
    return np.nan_to_num(logits).clip(-LARGEST_LOGIT, LARGEST_LOGIT)


def has_any(modalities: Sequence[str], inputs: Inputs) -> Array:
    """Which samples have any of these modalities."""
    return np.asarray(np.any([inputs.present(name) for name in modalities], axis=0))
