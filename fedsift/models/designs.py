"""Which encoders a run calls for, and how each is built. Nothing here needs torch.

An encoder's weights are split into *parts*, the units that are shared. Usually an encoder is one
part, named after its modality. A joint encoder also has the part `JOINT`.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from fedsift.common.records import Record
from fedsift.common.references import is_reference
from fedsift.errors import UserError, nearest
from fedsift.values import JOINT, Kind, Schema, Training

_BUILT_IN = ("auto", "head", "mlp", "cnn", "lstm", "resnet9", "batch-norm")
ON_EMBEDDINGS = ("head", "mlp", "mlp-bn")
"""The architectures that read embeddings. The others read signals or pixels."""


class Blueprint(NamedTuple):
    architecture: str
    input_shape: tuple[int, ...]


class NetworkDesign(Record):
    """All that it takes to build an encoder that is a network."""

    name: str
    """Its modality, or `JOINT`."""
    blueprints: dict[str, Blueprint]
    """For each modality that it reads."""
    parts: list[str]
    fuses: Literal["inputs", "features", "decisions"] | None
    classes: int
    multi_label: bool
    image_size: int


def network_design(training: Training, schema: Schema, name: str) -> NetworkDesign:
    joint = name == JOINT
    modalities = list(schema.modalities) if joint else [name]
    mixed = joint and _mixes_inputs(training, schema)
    blueprints = {}
    for modality in modalities:
        shape = schema.modalities[modality]
        chosen = "mlp" if mixed else architecture(training, shape.kind)
        if mixed or not _reads_raw(training, shape.kind):
            blueprints[modality] = Blueprint(chosen, (shape.size,))
        elif shape.kind == "image":
            blueprints[modality] = Blueprint(chosen, (3, training.image_size, training.image_size))
        else:
            blueprints[modality] = Blueprint(chosen, (len(shape.channels), shape.length))
    return NetworkDesign(
        name=name,
        blueprints=blueprints,
        parts=parts_of(training, schema, []) if joint else [name],
        fuses=training.joint if joint else None,
        classes=len(schema.classes),
        multi_label=schema.multi_label,
        image_size=training.image_size,
    )


def architecture(training: Training, kind: Kind) -> str:
    """The study's encoder where it suits this kind of modality, else the default for the kind."""
    name = training.encoder
    if not _suits(name, kind):
        name = training.signal_encoder if kind == "signal" else "head"
    if name == "batch-norm":
        return "cnn-bn" if kind == "signal" else "mlp-bn"
    return "mlp" if name == "head" and training.joint else name


def check_encoder(training: Training, schema: Schema) -> None:
    """Refuse an encoder that reads none of the schema's modalities."""
    kinds = {shape.kind for shape in schema.modalities.values()}

    def is_usable(name: str) -> bool:
        return name == "auto" or any(_suits(name, kind) for kind in kinds)

    if not is_usable(training.encoder):
        hint = nearest(training.encoder, filter(is_usable, _BUILT_IN))
        raise UserError(
            f"Setting 'encoder' is '{training.encoder}', which reads no"
            f" {' or '.join(sorted(kinds))}. Did you mean '{hint}'?"
        )


def encoder_names(training: Training, modalities: Iterable[str], round: int) -> list[str]:
    """The encoders that a site with these modalities uses in a round."""
    is_joint = training.joint is not None and round >= training.joint_from
    return [JOINT] if is_joint else sorted(modalities)


def parts_of(training: Training, schema: Schema, modalities: Iterable[str]) -> list[str]:
    """The parts that a site with these modalities holds."""
    if training.joint is None:
        return sorted(modalities)
    return [JOINT] if training.joint == "inputs" else [JOINT, *schema.modalities]


def is_head(training: Training, schema: Schema, part: str) -> bool:
    return part != JOINT and architecture(training, schema.modalities[part].kind) == "head"


def uses_embeddings(training: Training, schema: Schema, modality: str) -> bool:
    """Whether the modality's encoder reads its embeddings, and not its signals or pixels."""
    kind = schema.modalities[modality].kind
    return _mixes_inputs(training, schema) or not _reads_raw(training, kind)


def _suits(name: str, kind: Kind) -> bool:
    if name in ("head", "mlp", "batch-norm") or is_reference(name):
        return True
    return name != "auto" and kind == ("signal" if name in ("cnn", "lstm") else "image")


def _reads_raw(training: Training, kind: Kind) -> bool:
    return kind in ("signal", "image") and architecture(training, kind) not in ON_EMBEDDINGS


def _mixes_inputs(training: Training, schema: Schema) -> bool:
    """Whether inputs are fused that are not all raw signals or all raw images, so cannot stack."""
    kind, *other_kinds = {shape.kind for shape in schema.modalities.values()}
    stackable = _reads_raw(training, kind) and not other_kinds
    return training.joint == "inputs" and not stackable
