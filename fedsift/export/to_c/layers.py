"""Each of a compact model's layers as C statements."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

import numpy as np

from fedsift.common.records import Array
from fedsift.errors import UserError
from fedsift.export.to_c.compact import CompactDiscriminant, CompactGaussian, PackedAffine
from fedsift.export.to_c.distances import Distances
from fedsift.export.to_c.packing import Packed
from fedsift.export.to_c.source import Source, call
from fedsift.models.additive import AdditiveTerms
from fedsift.models.bank import ConvolutionBank
from fedsift.models.discriminant import Discriminant
from fedsift.models.gaussian import Gaussian
from fedsift.models.layers import Affine, Layer, Logits, Pointwise, Softmax, Standardise
from fedsift.models.trees import Trees
from fedsift.models.wide_bank import WideBank
from fedsift.schema import frame
from fedsift.values import Moments

_FUNCTIONS = {"arcsinh": "asinhf", "tanh": "tanhf", "exp": "bounded_exp"}
_NARROW_BITS, _WIDE_BITS, _LEAF_BITS = 14, 10, 8


class Vector(NamedTuple):
    """A buffer, and how many of its floats are in use."""

    name: str
    width: int


def apply(source: Source, layers: Sequence[Layer], values: Vector, last: str = "") -> Vector:
    """Two buffers take turns, so that no layer writes what it reads. `last` takes the result."""
    for index, layer in enumerate(layers):
        out = "work_b" if values.name == "work_a" else "work_a"
        if last and index == len(layers) - 1:
            out = last
        _layer(source, layer, values, out)
        values = Vector(out, layer.apply(np.zeros((1, values.width), "f4")).shape[1])
        source.buffer(*values)
    return values


def _layer(source: Source, layer: Layer, values: Vector, out: str) -> None:
    given, width = values
    match layer:
        case Standardise():
            standardise(source, given, out, 1, layer.scale)
            bound(source, out, out, 1, width, layer.scale, 0.0)
        case PackedAffine():
            source.call("multiply", given, out, source.matrix(layer.packed))
            if layer.bias is not None:
                source.call("add", out, out, len(layer.bias), source.array(layer.bias))
        case Affine():
            bias = np.zeros(width) + (0 if layer.bias is None else layer.bias)
            source.call("add", given, out, width, source.array(bias))
        case Pointwise():
            source.call("pointwise", given, out, width, layer.first, _FUNCTIONS[layer.function])
        case AdditiveTerms():
            _additive_terms(source, layer, values, out)
        case Softmax():
            source.call("to_probabilities", given, out, width, False)
        case Logits():
            source.call("to_logits", given, out, width, layer.floor, layer.multi_label)
        case Gaussian():
            _gaussian(source, layer, values, out)
        case Discriminant():
            _discriminant(source, layer, values, out)
        case Trees():
            source.call("tree_votes", given, out, trees(source, layer))
        case _:
            assert_never(layer)


def standardise(source: Source, given: str, out: str, steps: int, scale: Moments) -> None:
    means, deviations = source.array(scale.mean), source.array(frame.deviation(scale))
    source.call("standardise", given, out, steps, len(scale.mean), means, deviations)


def bound(
    source: Source, given: str, out: str, steps: int, width: int, scale: Moments | None, gap: float
) -> None:
    """`gap` in place of what is missing or beyond the scale's limit."""
    limit = scale.limit if scale and scale.limit else np.inf
    if scale and scale.counts is not None:
        limits = np.where(scale.counts > 0, limit, -1)
        source.call("bound", given, out, steps, width, source.array(limits), gap)
    else:
        source.call("bound", given, out, steps * width, 1, source.array([limit]), gap)


def distances(source: Source, form: Distances, values: Vector, out: str) -> None:
    point = source.buffer("point", values.width)
    source.buffer(out, form.count)
    source.call("rescale", values.name, point, *map(source.matrix, (form.centre, form.scale)))
    if shared := form.shared:
        matrices = map(source.matrix, (shared.means, shared.pulls, shared.axes))
        arrays = map(source.array, (shared.offsets, shared.precisions, shared.factors))
        constants = source.struct("Shared", *matrices, *arrays, shared.rest)
        gaps = source.buffer("scratch_a", values.width)
        along = source.buffer("scratch_b", len(shared.precisions))
        source.call("shared_distances", point, out, constants, gaps, along)
    else:
        source.call("fill", out, form.count, 0.0)
    if separate := form.separate:
        matrices = map(source.matrix, (separate.basis, separate.means, separate.precisions))
        along = source.buffer("scratch_b", separate.basis.codes.shape[1])
        source.call("add_separate", point, out, source.struct("Separate", *matrices), along)


def bank(source: Source, kernels: ConvolutionBank | WideBank) -> str:
    """Only the channels that a kernel reads are stored."""
    levels, count, _, taps = kernels.kernels.shape
    flat = kernels.kernels.reshape(levels * count, -1, taps)
    reads = np.asarray(flat.any(axis=2))
    strides, thresholds, ramp, bits = [1] * levels, np.zeros(0), 0.0, _NARROW_BITS
    if isinstance(kernels, WideBank):
        strides, thresholds, ramp = kernels.strides, kernels.thresholds, kernels.ramp
        bits = _WIDE_BITS
    indexes = reads.nonzero()[1], np.r_[0, reads.sum(axis=1).cumsum()], kernels.dilations, strides
    return source.struct(
        "Bank",
        source.matrix(Packed.of(flat[reads], bits, keeps_sums=True)),
        *(_indexes(source, numbers) for numbers in indexes),
        *map(source.array, (kernels.biases, thresholds)),
        *(levels, count, kernels.floor, ramp),
    )


def trees(source: Source, forest: Trees) -> str:
    nodes, leaves, children = [], [], []
    for root in forest.roots:
        members = _descendants(forest, root)
        is_leaf = forest.children[members, 0] == members
        numbers = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
        nodes.append(members[~is_leaf])
        leaves.append(members[is_leaf])
        children.append(numbers[np.searchsorted(members, forest.children[nodes[-1]])])
    if max(map(len, leaves)) >= 2**15:
        raise UserError("The model has a tree that is too large for C. Export it to ONNX.")
    inner = np.concatenate(nodes)
    values = forest.values[np.concatenate(leaves)].astype("f8")
    return source.struct(
        "Trees",
        source.matrix(Packed.of(values, _LEAF_BITS)),
        *(source.array(np.cumsum([0, *map(len, part)]), "u4") for part in (nodes, leaves)),
        _indexes(source, forest.features[inner]),
        source.array(forest.thresholds[inner]),
        source.array(np.concatenate(children), "i2"),
        len(forest.roots),
    )


def _descendants(forest: Trees, root: int) -> Array:
    """A tree's nodes in order. Its root comes first."""
    members = np.array([root])
    while len(more := np.union1d(members, forest.children[members])) > len(members):
        members = more
    return members


def _indexes(source: Source, numbers: Sequence[int] | Array) -> str:
    if np.max(numbers, initial=0) >= 2**16:
        raise UserError("The model has too many channels or steps for C. Export it to ONNX.")
    return source.array(numbers, "u2")


def _additive_terms(source: Source, terms: AdditiveTerms, values: Vector, out: str) -> None:
    given, width = values
    source.call("straight_terms", given, out, width, terms.squash)
    if terms.gaps:
        columns = _indexes(source, terms.gaps)
        source.call("gap_terms", given, f"{out} + {width}", columns, len(terms.gaps))
    if terms.hinges:
        hinges = source.array(np.c_[terms.knots, terms.slopes, terms.offsets])
        place, columns = f"{out} + {width + len(terms.gaps)}", _indexes(source, terms.bent)
        source.call("hinge_terms", out, place, columns, len(terms.bent), hinges, len(terms.knots))


def _gaussian(source: Source, gaussian: Gaussian, values: Vector, out: str) -> None:
    assert isinstance(gaussian, CompactGaussian)
    count, known = len(gaussian.known), source.array(gaussian.known, "u1")
    volumes = -gaussian.weight * gaussian.volume * np.log(gaussian.variances).mean(axis=1)
    distances(source, gaussian.form, values, out)
    source.call("student", out, count, gaussian.tail, gaussian.weight * (1 + gaussian.tail))
    source.call("add", out, out, count, source.array(volumes))
    if gaussian.multi_label:
        source.call("against_lacking", out, count // 2, known)
    else:
        source.call("against", out, count, known, call("highest_of", out, count, known))


def _discriminant(source: Source, discriminant: Discriminant, values: Vector, out: str) -> None:
    count = len(discriminant.radii)
    if not isinstance(discriminant, CompactDiscriminant):  # it knows no class
        source.call("fill", out, count, 0.0)
        return
    known = source.array(discriminant.radii > 0, "u1")
    distances(source, discriminant.form, values, out)
    source.call("student", out, count, discriminant.degrees_of_freedom, discriminant.exponent)
    if discriminant.multi_label:
        source.call("against", out, count - 1, known, f"{out}[{count - 1}]")
    else:
        source.call("against", out, count, known, call("mean_of", out, count, known))
