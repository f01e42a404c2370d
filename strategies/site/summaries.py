"""The summaries that a site makes of its training samples."""

import numpy as np
from scipy import sparse

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.data.samples import Samples
from fedsift.models.embedders import describe, embed
from fedsift.models.encoders import uses_embeddings
from fedsift.models.inputs import Inputs
from fedsift.protocol import Signature, Signatures
from fedsift.schema.agreement import THUMBNAIL
from fedsift.schema.frame import WIDEST, moments
from fedsift.values import Moments, Plan, Reading


def channel_moments(samples: Samples, rows: dict[str, Array]) -> dict[str, Moments]:
    columns = {name: samples.columns[name] for name in rows if len(rows[name])}
    return {name: moments(c.readings(rows[name])) for name, c in columns.items() if c.channels}


def wide_moments(samples: Samples, rows: dict[str, Array], reading: Reading) -> dict[str, Moments]:
    """Of the embeddings that are wider than the frame."""
    found = {}
    for name, chosen in rows.items():
        shape = describe(samples.columns[name], reading)
        if not shape.channels and shape.width > WIDEST:
            found[name] = moments(embed(samples.columns[name], shape, None, reading)[chosen])
    return found


def sign(inputs: Inputs, rows: dict[str, Array], plan: Plan) -> Signatures:
    """The signature that the plan asks for, and the moments of the embeddings that it needs."""
    targets = inputs.samples.targets(inputs.schema.classes)
    found = Signatures(signatures={}, moments={})
    by_class = plan.signature in ("classes", "sums")
    for name, chosen in rows.items():
        wanted = by_class or plan.fusion == "weighted"
        if wanted or uses_embeddings(plan, inputs.schema, name):
            found.moments[name] = moments(inputs.embeddings(name)[chosen])
        if by_class:
            if means := class_means(inputs.embeddings(name)[chosen], targets[chosen]):
                found.signatures[name] = means
        elif plan.signature != "none":
            found.signatures[name] = label_free(inputs, name, chosen, plan)
    return found


def whereabouts(inputs: Inputs, rows: dict[str, Array], plan: Plan) -> Signatures:
    """From a site without labels: only what is needed to place it in a group."""
    rows = rows if plan.signature in ("classes", "sums") else {}
    found = {name: moments(inputs.embeddings(name)[chosen]) for name, chosen in rows.items()}
    return Signatures(signatures={}, moments=found)


def most_directions(samples: int, fewest: int) -> int:
    """Of a scatter matrix. With as many directions as samples, it would span the samples."""
    return samples if fewest == 1 else (samples - 1) // max(fewest, 3)


def class_means(embeddings: Array, targets: Array) -> Signature | None:
    counts = targets.sum(axis=0)
    classes = np.flatnonzero(counts)
    if not len(classes):
        return None
    means = (
        sparse.csr_array(targets[:, classes]).T @ embeddings.astype("f8") / counts[classes, None]
    )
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
