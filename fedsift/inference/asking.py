"""Which unlabelled samples are most worth a label.

The samples are clustered, each weighted by how unsure the model is of it (Prabhu et al.,
arXiv:2010.08666), and the most typical of each cluster is asked for. The least sure themselves
would be a poor choice: they are odd ones, and would pull their class's mean aside.
"""

import numpy as np

from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.inference.deciding import Decider
from fedsift.inference.predictor import answer
from fedsift.models.model import Model

LEAST_DOUBT = 0.5
"""Added to each sample's doubt, which is at most one. A model can be sure and wrong."""


def most_worth_labelling(model: Model, samples: Samples, count: int) -> Array:
    """The rows of up to `count` samples, the most doubtful first."""
    from sklearn.cluster import KMeans

    predictions, inputs = answer(model, samples, Decider(model)), model.inputs(samples)
    doubts = np.full(len(samples), LEAST_DOUBT)
    if model.classes:
        doubts += 1 - model.schema_.labelling.lead(predictions.probabilities)
    if predictions.unfamiliar is not None:  # it may be of a class that the model lacks
        doubts[predictions.unfamiliar] = LEAST_DOUBT + 1

    points = np.hstack([inputs.features(name) for name in model.modalities])
    points = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-6)
    count = min(count, len(np.unique(points, axis=0)))
    clusters = KMeans(count, n_init=3, random_state=0).fit(points, sample_weight=doubts)
    distances = clusters.transform(points).min(axis=1)
    chosen = []
    for cluster in np.unique(clusters.labels_):
        members = np.flatnonzero(clusters.labels_ == cluster)
        chosen.append(members[distances[members].argmin()])
    return np.array(sorted(chosen, key=lambda row: -doubts[row]), int)
