"""How one modality's samples become the vectors that a model is fitted to."""

from fedsift.common.records import Record
from fedsift.models import probe, spaces
from fedsift.models.bank import ConvolutionBank, bank_for
from fedsift.models.layers import Affine, Layer, Pointwise, Standardise
from fedsift.models.wide_bank import WideBank, wide_bank_for
from fedsift.values import Schema


class Embedding(Record):
    """The embedder's output, then `layers`. A table's embedder only standardises its columns."""

    bank: ConvolutionBank | None = None
    """A signal's embedder. The others are pretrained, and named in the model's `reading`."""
    layers: list[Layer] = []
    wide_bank: WideBank | None = None
    """Gives a signal's wide features. A table's are its columns."""


def embedding_of(schema: Schema, modality: str, keeps_tails: bool = False) -> Embedding:
    """The embedding that every site of a run uses. It depends on no site's data.

    A table's extreme values are drawn in, unless it `keeps_tails`: anomalies lie there.
    """
    shape = schema.modalities[modality]
    bank = bank_for(len(shape.channels)) if shape.kind == "signal" else None
    if not shape.frame_width:
        return Embedding(bank=bank)

    layers: list[Layer] = []
    if modality in schema.wide:
        layers.append(Standardise(scale=schema.wide[modality]))
    if shape.kind == "table" and not shape.revision:
        return Embedding(
            layers=probe.narrowing(shape) if shape.probed else [*spaces.curves(shape.width)]
        )
    if shape.kind == "table" and not keeps_tails:
        layers.append(Pointwise(function="arcsinh"))
    if shape.kind == "signal" and shape.probed:
        layers += probe.narrowing(shape)
    elif shape.width > shape.frame_width:
        layers.append(Affine(weight=spaces.projection(shape.width, shape.frame_width)))

    wide_bank = None
    if bank and shape.wide_width:
        wide_bank = wide_bank_for(len(shape.channels), shape.length, shape.wide_width)
    return Embedding(bank=bank, layers=layers, wide_bank=wide_bank)
