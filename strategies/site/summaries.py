"""The summaries that a site makes of its training samples."""

import numpy as np
from scipy import sparse

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.models.embedders import describe, embed
from fedsift.schema import frame
from fedsift.values import Moments, Reading, Signature

THUMBNAIL = 32
"""The side to which images shrink for signatures that are not made by the embedder."""


def channel_moments(samples: Samples) -> dict[str, Moments]:
    """The moments of each signal's channels and each table's columns."""
    return {
        name: frame.moments(column.readings(np.flatnonzero(column.present)))
        for name, column in samples.columns.items()
        if column.channels and column.present.any()
    }


def wide_moments(samples: Samples, reading: Reading) -> dict[str, Moments]:
    """The moments of the embeddings that are wider than the frame."""
    moments = {}
    for name, column in samples.columns.items():
        shape = describe(column, reading)
        if not shape.channels and shape.width > frame.WIDEST:
            moments[name] = frame.moments(embed(column, shape, None, reading)[column.present])
    return moments


def largest_moments(width: int) -> Moments:
    """Moments of zeros that are as large on the wire as any of this width."""
    zeros = np.zeros(width, "f4")
    return Moments(count=2**48, mean=zeros, variance=zeros)


def class_means(embeddings: Array, targets: Array) -> Signature | None:
    counts = targets.sum(axis=0)
    classes = np.flatnonzero(counts)
    if not len(classes):
        return None
    sums = sparse.csr_array(targets[:, classes]).T @ embeddings.astype("f8")
    return Signature(
        vectors=(sums / counts[classes, None]).astype("f4"),
        classes=classes.tolist(),
        counts=counts[classes].tolist(),
    )


def most_directions(patients: int, fewest: int) -> int:
    """The highest rank of a scatter that may leave. At the rank of the samples, it spans them."""
    return limits.SAMPLES if fewest == 1 else (patients - 1) // max(fewest, 3)
