"""A model with fewer and shorter numbers. It still runs in Python, which shows what that costs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import InstanceOf

from fedsift.common.records import Array
from fedsift.export.to_c.distances import Distances
from fedsift.export.to_c.packing import Packed
from fedsift.models import layers
from fedsift.models.discriminant import Discriminant
from fedsift.models.experts import Branch, Chain
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import Inputs
from fedsift.models.layers import Affine, Layer
from fedsift.models.model import Model
from fedsift.models.quantising import restored
from fedsift.models.trees import Trees
from fedsift.models.unfamiliar.detector import Detector


class Detail(NamedTuple):
    """How much of a model is kept."""

    rank: int
    """Directions of a Gaussian's covariance. A discriminant counts for less, and gets half."""
    directions: int
    """Those in which each class keeps a variance of its own."""
    bits: int
    tree_share: float = 1.0
    has_wide: bool = True
    """Whether a signal's wide features are made."""


DETAILS = (
    Detail(1024, 1024, 16),
    Detail(96, 48, 8),
    Detail(64, 24, 7),
    Detail(48, 16, 6),
    Detail(40, 12, 6),
    Detail(32, 12, 5),
    Detail(24, 8, 5, 0.5),
    Detail(16, 4, 4, 0.25),
    Detail(24, 8, 5, 0.1, has_wide=False),
    Detail(8, 2, 4, 0.03, has_wide=False),
)
"""From all of it, to the least that is still the same model."""


class PackedAffine(Affine):
    packed: InstanceOf[Packed]


class CompactGaussian(Gaussian):
    form: InstanceOf[Distances]

    def distances(self, values: Array) -> Array:
        return self.form.apply(values)


class CompactDiscriminant(Discriminant):
    form: InstanceOf[Distances]

    def distances(self, values: Array) -> Array:
        return self.form.apply(values)


def compact(model: Model, detail: Detail, examples: Inputs) -> Model:
    """Biases make up for the rounding of weights, at the mean of the `examples`."""
    compactor = _Compactor(detail, examples, _wide_means(model))
    embeddings = {
        name: embedding.but(layers=[_packed(layer, 16) for layer in embedding.layers])
        for name, embedding in model.embeddings.items()
    }
    return model.but(
        embeddings=embeddings,
        branches=[compactor.branch(branch) for branch in model.branches],
        detectors={name: compactor.detector(entry) for name, entry in model.detectors.items()},
    )


@dataclass
class _Compactor:
    detail: Detail
    examples: Inputs
    wide_means: dict[str, Array]

    def branch(self, branch: Branch) -> Branch:
        encoder = self._chain(branch.encoder) if isinstance(branch.encoder, Chain) else None
        experts = [
            [self._chain(chain) for chain in chains if self._keeps(chain)]
            for chains in branch.experts
        ]
        return branch.but(encoder=encoder, experts=experts)

    def detector(self, detector: Detector) -> Detector:
        if detector.gaussian is None:
            return detector
        return detector.but(gaussian=self._gaussian(detector.gaussian))

    def _keeps(self, chain: Chain) -> bool:
        """Only a classifier can do without an expert."""
        is_wide = chain.source == "wide" and self.examples.embedding(chain.modality).wide_bank
        return self.detail.has_wide or not is_wide or bool(self.examples.reading.task)

    def _chain(self, chain: Chain) -> Chain:
        values = getattr(self.examples, chain.source)(chain.modality)
        values = values[self.examples.present(chain.modality)]
        if chain.source == "wide":
            values = self.wide_means.get(chain.modality, values)
        compacted = []
        for layer in chain.layers:
            compacted.append(self._layer(layer, values))
            values = layers.apply([layer], values)
        return chain.but(layers=compacted)

    def _layer(self, layer: Layer, values: Array) -> Layer:
        rank, _, bits, tree_share, _ = self.detail
        match layer:
            case Affine(weight=np.ndarray() as weight):
                # A small matrix costs little in full.
                return _packed(layer, bits if len(weight) > 256 else 16, values)
            case Gaussian():
                return self._gaussian(layer)
            case Discriminant() if layer.radii.any():
                form = Distances.of_discriminant(layer, rank // 2, bits)
                return CompactDiscriminant(**dict(layer), form=form)
            case Trees():
                return layer.but(roots=layer.roots[: max(round(tree_share * len(layer.roots)), 1)])
        return layer

    def _gaussian(self, gaussian: Gaussian) -> Gaussian:
        rank, directions, bits, _, _ = self.detail
        form = Distances.of_gaussian(gaussian, rank, directions, bits)
        return CompactGaussian(**dict(gaussian), form=form)


def _wide_means(model: Model) -> dict[str, Array]:
    """The federation's class means of wide features, where the model has kept them."""
    summaries = {name: sums[0].wide for name, sums in model.origin.pooled.items()}
    return {name: restored(wide.means) for name, wide in summaries.items() if wide}


def _packed(layer: Layer, bits: int, values: Array | None = None) -> Layer:
    if not isinstance(layer, Affine) or layer.weight is None:
        return layer
    packed, bias = Packed.of(layer.weight, bits), layer.bias
    if values is not None and len(values):
        bias = values.mean(axis=0) @ (layer.weight - packed.values) + (0 if bias is None else bias)
    return PackedAffine(weight=packed.values, bias=bias, packed=packed)
