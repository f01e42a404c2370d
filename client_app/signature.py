"""The summaries that a site makes of its training samples. Small classes stay out of them all."""

import numpy as np

from fedsift.data.samples import Column
from fedsift.models.inputs import Inputs
from fedsift.protocol import Moments, Plan, Signature
from fedsift.records import Array
from fedsift.schema import THUMBNAIL
from fedsift.seeds import generator


def eligible(targets: Array, rows: Array, fewest: int) -> Array:
    """The rows whose classes all have `fewest` samples among the rows returned.

    Means over all samples would give a small class away: the total, less the large classes.
    """
    while True:
        small = targets[rows].sum(axis=0) < fewest
        kept = rows[~targets[rows][:, small].any(axis=1)]
        if len(kept) == len(rows):
            return rows if len(rows) >= fewest else rows[:0]
        rows = kept


def moments(values: Array) -> Moments:
    """Over the first axis, ignoring NaN."""
    known = np.maximum((~np.isnan(values)).sum(axis=0), 1)
    mean = np.nansum(values, axis=0, dtype="f8") / known
    variance = np.nansum((values - mean.astype("f4")) ** 2, axis=0, dtype="f8") / known
    return Moments(count=len(values), mean=mean.astype("f4"), variance=variance.astype("f4"))


def channel_moments(column: Column, rows: Array) -> Moments:
    return moments(np.concatenate([np.atleast_2d(column.values[row]) for row in rows]))


def class_means(embeddings: Array, targets: Array) -> Signature | None:
    counts = targets.sum(axis=0)
    classes = np.flatnonzero(counts)
    if not len(classes):
        return None
    means = targets[:, classes].T.astype("f8") @ embeddings / counts[classes, None]
    return Signature(
        vectors=means.astype("f4"), classes=classes.tolist(), counts=counts[classes].tolist()
    )


def label_free(inputs: Inputs, modality: str, rows: Array, plan: Plan) -> Signature:
    """FECFL's mean, or PACFL's leading singular vectors."""
    vectors = _vectors(inputs, modality, rows, plan)
    if plan.signature == "mean":
        return Signature(vectors=vectors.mean(axis=0, keepdims=True))
    # As many vectors as samples would span the samples themselves.
    rank = min(plan.subspace_rank, len(rows) // inputs.reading.min_class_size)
    return Signature(vectors=np.linalg.svd(vectors, full_matrices=False)[2][:rank])


def _vectors(inputs: Inputs, modality: str, rows: Array, plan: Plan) -> Array:
    kind = inputs.schema.modalities[modality].kind
    if plan.signature_of == "raw" and kind in ("signal", "image"):
        return inputs.raw(modality, rows, THUMBNAIL).reshape(len(rows), -1)
    if plan.signature_of == "untrained" and kind == "image":  # the signals' bank is untrained too
        from fedsift.models.network import untrained_features

        batches = np.array_split(rows, len(rows) // 64 + 1)
        images = (inputs.raw(modality, batch, THUMBNAIL) for batch in batches)
        return untrained_features(images, generator(inputs.reading.seed, "untrained"))
    return inputs.embeddings(modality)[rows]
