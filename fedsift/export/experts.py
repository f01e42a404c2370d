"""What a model makes of one modality, as a graph. Each function mirrors the class that it takes.

The two square matrices are most of a file, so they are kept in 16 bits. Only a squared length,
which all classes nearly share, passes through them. What tells classes apart is exact.
"""

import numpy as np

from fedsift.common.records import Array
from fedsift.export.graph import FLOAT, Value
from fedsift.export.inputs import Input
from fedsift.maths.labelling import Labelling
from fedsift.models import discriminant, sift, trees
from fedsift.models.familiar import Familiar
from fedsift.models.model import Experts


def logits(
    experts: Experts | sift.Posterior, read: Input, labels: Labelling, classes: int
) -> tuple[Value, Value]:
    """The federation's expert, and the site's own."""
    if isinstance(experts, Experts):
        own, start = _scores(experts.own, read.embeddings, labels, classes), experts.head_start
        return _scores(start, read.features, labels, classes) if start else own, own
    shared = own = read.present * np.zeros(classes)
    if experts.gaussian:
        shared = _likelihoods(experts.gaussian, read.embeddings, labels)
    if experts.trees:
        shares = votes(experts.trees, read.standardised)
        own = (shares + trees.LEAST_VOTE).op("Log")
        own = own if labels.exclusive else own - (shares * -1.0 + (1 + trees.LEAST_VOTE)).op("Log")
    if experts.discriminant:
        scores = _scores(experts.discriminant, read.embeddings, labels, classes)
        own += scores * (trees.BESIDE_TREES if experts.trees else 1.0)
    return shared, own


def unfamiliar(familiar: Familiar, read: Input) -> Value:
    """(n, 1): one or zero."""
    found = read.present * 0.0
    if familiar.reach is not None:
        squares = read.deviations * read.deviations
        squares = squares.reduced("Mean", 2, keep=False) if read.shape.kind == "signal" else squares
        found = (squares > familiar.reach**2).to(FLOAT).reduced("Max")
    if familiar.gaussian and familiar.limits is not None:
        known = np.flatnonzero(familiar.gaussian.known)
        sound = len(familiar.limits)  # on their own, these rows share the expert's constants
        classes = _distances(familiar.gaussian, read.embeddings, slice(sound)).columns(known)
        nearest = (classes / familiar.limits[known]).reduced("Min")
        found = found.op("Max", (nearest > 1.0).to(FLOAT))
        if familiar.faults:
            faults = _distances(familiar.gaussian, read.embeddings, slice(sound, None))
            found = found.op("Max", (classes.reduced("Min") > faults.reduced("Min")).to(FLOAT))
    return found * read.present


def votes(forest: trees.Trees, inputs: Value) -> Value:
    nodes = np.arange(len(forest.children))
    tree = np.searchsorted(forest.roots, nodes, "right") - 1
    first, is_leaf = forest.roots[tree], forest.children[:, 0] == nodes
    leaves, classes = np.nonzero(
        forest.values * is_leaf[:, None] + is_leaf[:, None] * _first(forest)
    )
    below = (forest.children - first[:, None]) * ~is_leaf[:, None]
    return inputs.op(
        "TreeEnsembleRegressor",
        domain="ai.onnx.ml",
        n_targets=forest.values.shape[1],
        aggregate_function="AVERAGE",
        nodes_treeids=tree.tolist(),
        nodes_nodeids=(nodes - first).tolist(),
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=forest.features.tolist(),
        nodes_values=forest.thresholds.astype("f8").tolist(),
        nodes_truenodeids=below[:, 0].tolist(),
        nodes_falsenodeids=below[:, 1].tolist(),
        target_treeids=tree[leaves].tolist(),
        target_nodeids=(nodes - first)[leaves].tolist(),
        target_ids=classes.tolist(),
        target_weights=forest.values[leaves, classes].astype("f8").tolist(),
    )


def _first(forest: trees.Trees) -> Array:
    """Every leaf must name a class, if only with a weight of zero."""
    return np.outer(~forest.values.any(axis=1), np.arange(forest.values.shape[1]) == 0)


def _distances(gaussian: sift.Gaussian, embeddings: Value, rows: slice = slice(None)) -> Value:
    basis, width = gaussian.basis.astype("f8"), gaussian.means.shape[1]
    centre = np.linalg.solve(basis.T, gaussian.means[gaussian.known].mean(axis=0)).astype("f4")
    means = gaussian.means[rows] - centre @ basis
    weights = 1 / gaussian.variances[rows].astype("f8") / width
    gaps = embeddings - centre
    points = gaps @ embeddings.graph.compact(basis)
    distinct, each = np.unique(weights, axis=0, return_inverse=True)
    squares = ((points * points) @ distinct.T).columns(each.ravel())
    squares += (means**2 * weights).sum(axis=1)
    return (squares + gaps @ (-2 * basis @ (means * weights).T)).op("Relu")


def _likelihoods(gaussian: sift.Gaussian, embeddings: Value, labels: Labelling) -> Value:
    volumes = np.log(gaussian.variances).mean(axis=1) * labels.exclusive
    scores = (_distances(gaussian, embeddings) / sift.TAIL + 1.0).op("Log") * -(1 + sift.TAIL)
    scores, known = scores - sift.VOLUME * volumes, gaussian.known
    if labels.exclusive:
        return (scores - scores.columns(np.flatnonzero(known)).reduced("Max")) * (1.0 * known)
    having, lacking = (scores.columns(each) for each in np.split(np.arange(len(known)), 2))
    return (having - lacking) * (1.0 * known.reshape(2, -1).all(axis=0))


def _scores(
    fitted: discriminant.Discriminant, points: Value, labels: Labelling, classes: int
) -> Value:
    known, basis = fitted.radii > 0, fitted.basis.astype("f8")
    if not known.any():
        return points.columns([0]) * np.zeros(classes)
    centre = fitted.means[known].mean(axis=0)
    means, gaps = (fitted.means - centre).astype("f8"), points - centre
    pulls = means - means @ basis.T @ basis
    squares = _whitened_squares(gaps, basis)
    distances = (squares + gaps @ (-2 * pulls.T) + (means * pulls).sum(axis=1)).op("Relu")
    distances /= fitted.floor * np.where(known, fitted.radii, 1)
    scores = (distances + discriminant.DEGREES_OF_FREEDOM).op("Log") * -fitted.exponent
    if not labels.exclusive:
        return (scores.columns(range(classes)) - scores.columns([classes])) * (1.0 * known[:-1])
    return (scores - scores.columns(np.flatnonzero(known)).reduced("Mean")) * (1.0 * known)


def _whitened_squares(gaps: Value, basis: Array) -> Value:
    """x' (I - basis' basis) x. That difference magnifies rounding, so a large basis avoids it."""
    rank, width = basis.shape
    if 4 * rank <= width:
        along = (gaps @ basis.T).reduced("SumSquare") if rank else 0.0
        return gaps.reduced("SumSquare") - along
    values, vectors = np.linalg.eigh(np.eye(width) - basis.T @ basis)
    return (gaps @ gaps.graph.compact(vectors * np.sqrt(values.clip(0)))).reduced("SumSquare")
