"""How one modality's samples become the vectors that a model is fitted to."""

from fedsift.common.records import Record
from fedsift.models import probe, spaces
from fedsift.models.bank import ConvolutionBank, bank_for
from fedsift.models.layers import Affine, Layer, Standardise
from fedsift.values import Schema


class Embedding(Record):
    """The embedder's output, then `layers`. A table's embedder only standardises its columns."""

    bank: ConvolutionBank | None = None
    """A signal's embedder. The others are pretrained, and named in the model's `reading`."""
    layers: list[Layer] = []


def embedding_of(schema: Schema, modality: str) -> Embedding:
    """The embedding that every site of a run uses. It follows from the schema alone."""
    shape = schema.modalities[modality]
    bank = bank_for(len(shape.channels)) if shape.kind == "signal" else None
    if not shape.frame_width:
        return Embedding(bank=bank)

    layers: list[Layer] = []
    if modality in schema.wide:
        layers.append(Standardise(scale=schema.wide[modality]))
    if shape.probed and shape.kind in ("signal", "table"):
        layers += probe.narrowing(shape)
    elif shape.kind == "table":
        layers += spaces.curves(shape.width, shape.frame_width)
    elif shape.width > shape.frame_width:
        layers.append(Affine(weight=spaces.projection(shape.width, shape.frame_width)))
    return Embedding(bank=bank, layers=layers)
