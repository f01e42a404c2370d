"""Each of a model's layers as part of a graph.

The square matrices of the two heads are most of a file, so they are kept in 16 bits. Only a squared
length, which all classes nearly share, passes through them. What tells classes apart is exact.
"""

from collections.abc import Iterable
from typing import assert_never

import numpy as np

from fedsift.common.records import Array
from fedsift.export.to_onnx.graph import FLOAT, Value
from fedsift.models.additive import AdditiveTerms
from fedsift.models.discriminant import Discriminant
from fedsift.models.gaussian import Gaussian
from fedsift.models.layers import (
    LARGEST_EXPONENT,
    Affine,
    Layer,
    Logits,
    Pointwise,
    Softmax,
    Standardise,
)
from fedsift.models.trees import Trees
from fedsift.schema import frame
from fedsift.values import Moments

_FUNCTIONS = {"arcsinh": "Asinh", "tanh": "Tanh", "exp": "Exp"}
_LAST = np.iinfo("i8").max


def apply(layers: Iterable[Layer], values: Value) -> Value:
    for layer in layers:
        values = _layer(layer, values)
    return values


def _layer(layer: Layer, values: Value) -> Value:
    match layer:
        case Standardise():
            return standardised(values, layer.scale)
        case Affine():
            if layer.weight is not None:
                values = values @ layer.weight
            return values if layer.bias is None else values + layer.bias
        case Pointwise():
            kept = values.op("Slice", [0], [layer.first], [1])
            changed = values.op("Slice", [layer.first], [_LAST], [1])
            if layer.function == "exp":
                changed = changed.op("Min", LARGEST_EXPONENT)
            return values.graph.joined([kept, changed.op(_FUNCTIONS[layer.function])])
        case AdditiveTerms():
            return _additive_terms(layer, values)
        case Softmax():
            return values.op("Softmax")
        case Logits():
            logs = (values + layer.floor).op("Log")
            if layer.multi_label:
                return logs - (values * -1.0 + (1 + layer.floor)).op("Log")
            return logs
        case Gaussian():
            return _gaussian(layer, values)
        case Discriminant():
            return _discriminant(layer, values)
        case Trees():
            return _trees(layer, values)
    assert_never(layer)


def standardised(values: Value, scale: Moments | None) -> Value:
    return bounded(deviations(values, scale, 0), scale, 0)


def deviations(values: Value, scale: Moments | None, axes: int) -> Value:
    """The values in deviations from the mean. So many `axes` follow that of the channels."""
    if scale is None:
        return values
    return (values - _along(scale.mean, axes)) / _along(frame.deviation(scale), axes)


def bounded(deviations: Value, scale: Moments | None, axes: int, gap: float = 0.0) -> Value:
    """`gap` in place of what is missing or beyond the scale's limit."""
    limits = np.array([scale.limit if scale and scale.limit else np.inf])
    if scale and scale.counts is not None:
        limits = np.where(scale.counts > 0, limits, -1)
    sound = deviations.op("Abs").op("LessOrEqual", _along(limits, axes))
    return sound.op("Where", deviations, gap)


def distances(gaussian: Gaussian, values: Value, rows: slice = slice(None)) -> Value:
    """The distances from these rows of the Gaussian."""
    basis = gaussian.basis.astype("f8")
    centre = (gaussian.means[gaussian.known].mean(axis=0) @ np.linalg.pinv(basis)).astype("f4")
    means = gaussian.means[rows] - centre @ basis
    precisions = 1 / gaussian.variances[rows].astype("f8") / gaussian.means.shape[1]

    gaps = values - centre
    points = gaps @ values.graph.compact(basis)
    distinct, position = np.unique(precisions, axis=0, return_inverse=True)
    squares = ((points * points) @ distinct.T).columns(position.ravel())
    squares += (means**2 * precisions).sum(axis=1)
    return (squares + gaps @ (-2 * basis @ (means * precisions).T)).op("Relu")


def _additive_terms(terms: AdditiveTerms, values: Value) -> Value:
    missing = values.op("IsNaN")
    straight = (missing.op("Where", 0.0, values) / terms.squash).op("Asinh") * terms.squash
    parts = [straight]
    if terms.gaps:
        parts.append(missing.to(FLOAT).columns(terms.gaps))
    if terms.hinges:
        bent = straight.columns(np.repeat(terms.bent, len(terms.knots)))
        knots, slopes, offsets = np.tile(
            [terms.knots, terms.slopes, terms.offsets], len(terms.bent)
        )
        parts.append((bent - knots).op("Relu") - bent * slopes - offsets)
    return values.graph.joined(parts)


def _gaussian(gaussian: Gaussian, values: Value) -> Value:
    scores = (distances(gaussian, values) / gaussian.tail + 1.0).op("Log") * -(1 + gaussian.tail)
    scores -= gaussian.volume * np.log(gaussian.variances).mean(axis=1)
    scores *= gaussian.weight
    known = gaussian.known
    if gaussian.multi_label:
        having, lacking = np.split(np.arange(len(known)), 2)
        both_known = known[having] & known[lacking]
        return (scores.columns(having) - scores.columns(lacking)) * both_known.astype("f4")
    return (scores - scores.columns(np.flatnonzero(known)).reduced("Max")) * known.astype("f4")


def _discriminant(discriminant: Discriminant, values: Value) -> Value:
    known = discriminant.radii > 0
    if not known.any():
        return values.columns([0]) * np.zeros(len(known))
    basis = discriminant.basis.astype("f8")
    centre = discriminant.means[known].mean(axis=0)
    means = (discriminant.means - centre).astype("f8")
    pulls = means - means @ basis.T @ basis

    gaps = values - centre
    squares = _whitened_squares(gaps, basis) + gaps @ (-2 * pulls.T) + (means * pulls).sum(axis=1)
    squares = squares.op("Relu") / (discriminant.floor * np.where(known, discriminant.radii, 1))
    scores = (squares + discriminant.degrees_of_freedom).op("Log") * -discriminant.exponent
    if discriminant.multi_label:
        last = len(known) - 1
        return (scores.columns(range(last)) - scores.columns([last])) * known[:-1].astype("f4")
    return (scores - scores.columns(np.flatnonzero(known)).reduced("Mean")) * known.astype("f4")


def _whitened_squares(gaps: Value, basis: Array) -> Value:
    """x' (I - basis' basis) x. That difference magnifies rounding, so a large basis avoids it."""
    rank, width = basis.shape
    if 4 * rank <= width:
        along_basis = (gaps @ basis.T).reduced("SumSquare") if rank else 0.0
        return gaps.reduced("SumSquare") - along_basis
    values, vectors = np.linalg.eigh(np.eye(width) - basis.T @ basis)
    return (gaps @ gaps.graph.compact(vectors * np.sqrt(values.clip(0)))).reduced("SumSquare")


def _trees(trees: Trees, values: Value) -> Value:
    nodes = np.arange(len(trees.children))
    tree_of = np.searchsorted(trees.roots, nodes, "right") - 1
    root_of = trees.roots[tree_of]
    is_leaf = trees.children[:, 0] == nodes
    children = (trees.children - root_of[:, None]) * ~is_leaf[:, None]

    voted = trees.values != 0
    voted[~voted.any(axis=1), 0] = True  # every leaf must name a class, if only with a zero
    leaves, classes = np.nonzero(voted & is_leaf[:, None])
    return values.op(
        "TreeEnsembleRegressor",
        domain="ai.onnx.ml",
        n_targets=trees.values.shape[1],
        aggregate_function="AVERAGE",
        nodes_treeids=tree_of.tolist(),
        nodes_nodeids=(nodes - root_of).tolist(),
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=trees.features.tolist(),
        nodes_values=trees.thresholds.astype("f8").tolist(),
        nodes_truenodeids=children[:, 0].tolist(),
        nodes_falsenodeids=children[:, 1].tolist(),
        target_treeids=tree_of[leaves].tolist(),
        target_nodeids=(nodes - root_of)[leaves].tolist(),
        target_ids=classes.tolist(),
        target_weights=trees.values[leaves, classes].astype("f8").tolist(),
    )


def _along(vector: Array, axes: int) -> Array:
    return vector.reshape(-1, *[1] * axes)
