"""Which unlabelled samples are most worth a label, and making the most of a few labels.

The samples are clustered, each weighted by how unsure the model is of it (Prabhu et al.,
arXiv:2010.08666), and the most typical of each cluster is asked for. The least sure themselves
would be a poor choice: they are odd ones, and would pull their class's mean aside.
"""

from dataclasses import replace

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.inference.deciding import Decider
from fedsift.inference.predictor import answer
from fedsift.models.model import Model

CELLS_PER_CANDIDATE = 400
LEAST_DOUBT = 0.5
"""Added to each sample's doubt, which is at most one. A model can be sure and wrong."""
NEIGHBOURS = 5
"""The most samples that one label is lent to, itself included."""
FEW_LABELS = 3
"""For each class. More than this outweigh the other sites' sums by themselves."""


def most_worth_labelling(model: Model, samples: Samples, count: int) -> Array:
    """The rows of up to `count` samples, the most doubtful first."""
    from sklearn.cluster import KMeans

    predictions = answer(model, samples, Decider(model))
    doubts = np.full(len(samples), LEAST_DOUBT)
    if model.classes:
        doubts += 1 - model.schema_.labelling.lead(predictions.probabilities)
    if predictions.unfamiliar is not None:  # it may be of a class that the model lacks
        doubts[predictions.unfamiliar] = LEAST_DOUBT + 1

    points = _points(model, samples)
    count = min(count, len(np.unique(points, axis=0)))
    clusters = KMeans(count, n_init=3, random_state=0).fit(points, sample_weight=doubts)
    distances = clusters.transform(points).min(axis=1)
    chosen = []
    for cluster in np.unique(clusters.labels_):
        members = np.flatnonzero(clusters.labels_ == cluster)
        chosen.append(members[distances[members].argmin()])
    return np.array(sorted(chosen, key=lambda row: -doubts[row]), int)


def with_lent_labels(model: Model, samples: Samples) -> Samples | None:
    """The samples, with each label also on its nearest neighbours. None if that is not needed.

    It is needed if the model was fitted to these few labels and still contradicts one of them.
    """
    from scipy.spatial.distance import cdist

    labelled, unlabelled = samples.train_rows, samples.unlabelled_rows
    is_few = 0 < len(labelled) <= min(FEW_LABELS * len(model.classes), len(unlabelled))
    if model.schema_.multi_label or not is_few:
        return None
    known = samples.take(labelled, keep_empty=True)
    if [(label,) for label in answer(model, known, Decider(model)).labels] == known.labels:
        return None

    rows = np.r_[labelled, chunks.some(unlabelled, CELLS_PER_CANDIDATE)]
    points = _points(model, samples.take(rows, keep_empty=True))
    distances = cdist(points, points[: len(labelled)])
    nearest, labels = distances.argmin(axis=1), list(samples.labels)
    for index, lender in enumerate(labelled):
        around = np.flatnonzero(nearest == index)
        around = around[np.argsort(distances[around, index])]
        for row in rows[around[: min(NEIGHBOURS, len(around) // 2)]]:
            labels[row] = labels[row] or labels[lender]
    return replace(samples, labels=labels)


def _points(model: Model, samples: Samples) -> Array:
    inputs = model.inputs(samples)
    points = np.hstack([inputs.features(name) for name in model.modalities])
    return (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-6)
