"""Which encoders a plan calls for, and what a site can do with one.

An encoder's weights are split into *parts*, the units that are shared. Usually an encoder is one
part, named after its modality. A joint encoder also has the part `JOINT`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array, Weights
from fedsift.common.references import is_reference
from fedsift.errors import UserError, nearest
from fedsift.models.inputs import Inputs
from fedsift.values import JOINT, Kind, Plan, Schema

Parts = dict[str, Weights]
_BUILT_IN = ("auto", "head", "mlp", "cnn", "lstm", "resnet9", "batch-norm")
ON_EMBEDDINGS = ("head", "mlp", "mlp-bn")
"""The architectures that read embeddings. The others read signals or pixels."""


@dataclass(frozen=True)
class Lesson:
    """One bout of training."""

    rows: Array
    targets: Array
    offset: Array
    """Added to the logits: the site's log prior, or zeros."""
    rng: np.random.Generator
    centres: Array | None = None
    """Class means to replay; NaN for a class that nobody signed."""
    pull: float = 0.0
    anchor: Parts | None = None
    """`pull / 2 * |w - anchor|^2` is added to the loss. With no anchor, it is the start."""
    loss: Callable[[Any, Any, Array], Any] | None = None
    """In place of cross-entropy: from tensors of logits and targets, and positions in `rows`."""
    gradient: Callable[[Parts, Parts], Parts] | None = None
    """From the weights and the loss's gradient at each step, the gradient to follow."""


class Encoder(Protocol):
    name: str
    modalities: list[str]
    parts: list[str]

    def initial(self, rng: np.random.Generator) -> Parts: ...

    def logits(self, weights: Parts, inputs: Inputs, rows: Array) -> Array: ...

    def train(self, weights: Parts, inputs: Inputs, lesson: Lesson) -> Parts: ...


def architecture(plan: Plan, kind: Kind) -> str:
    """The plan's encoder where it suits this kind of modality, else the default for the kind."""
    name = plan.encoder
    if not _suits(name, kind):
        name = plan.signal_encoder if kind == "signal" else "head"
    if name == "batch-norm":
        return "cnn-bn" if kind == "signal" else "mlp-bn"
    return "mlp" if name == "head" and plan.joint else name


def check_encoder(plan: Plan, schema: Schema) -> None:
    kinds = {shape.kind for shape in schema.modalities.values()}
    if plan.encoder != "auto" and not any(_suits(plan.encoder, kind) for kind in kinds):
        fitting = [
            name for name in _BUILT_IN if name == "auto" or any(_suits(name, k) for k in kinds)
        ]
        raise UserError(
            f"Setting 'encoder' is '{plan.encoder}', which reads no {' or '.join(sorted(kinds))}."
            f" Did you mean '{nearest(plan.encoder, fitting)}'?"
        )


def _suits(name: str, kind: Kind) -> bool:
    if name in ("head", "mlp", "batch-norm") or is_reference(name):
        return True
    return name != "auto" and kind == ("signal" if name in ("cnn", "lstm") else "image")


def parts_of(plan: Plan, schema: Schema, modalities: Iterable[str]) -> list[str]:
    """The parts that a site with these modalities holds."""
    if plan.joint is None:
        return sorted(modalities)
    return [JOINT] if plan.joint == "inputs" else [JOINT, *schema.modalities]


def is_head(plan: Plan, schema: Schema, part: str) -> bool:
    return part != JOINT and architecture(plan, schema.modalities[part].kind) == "head"


def uses_embeddings(plan: Plan, schema: Schema, modality: str) -> bool:
    kind = schema.modalities[modality].kind
    mixed = plan.joint == "inputs" and not stacks(plan, schema)
    reads_raw = kind in ("signal", "image") and architecture(plan, kind) not in ON_EMBEDDINGS
    return mixed or not reads_raw


def stacks(plan: Plan, schema: Schema) -> bool:
    """Whether the modalities are all raw signals, or all raw images, and so can be stacked."""
    kind, *others = {shape.kind for shape in schema.modalities.values()}
    raw = kind in ("signal", "image") and architecture(plan, kind) not in ON_EMBEDDINGS
    return raw and not others


def encoders(plan: Plan, schema: Schema, modalities: Iterable[str], round: int) -> list[Encoder]:
    joint = plan.joint is not None and round >= plan.joint_from
    return [build(plan, schema, name) for name in ([JOINT] if joint else sorted(modalities))]


def build(plan: Plan, schema: Schema, name: str) -> Encoder:
    if is_head(plan, schema, name):
        from fedsift.models.head import Head

        return Head(plan, schema, name)
    require("torch", "Training a network, as this strategy or 'encoder' does,")
    from fedsift.models.network import Network

    return Network(plan, schema, name)
