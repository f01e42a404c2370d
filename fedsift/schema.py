"""Whether sites' data agree, and the schema that follows if they do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedsift import limits
from fedsift.protocol import Description, Moments, Plan, Schema, Shape
from fedsift.records import Array

THUMBNAIL = 32
"""The side to which images shrink for signatures that are not made by the embedder."""


def pool(moments: Sequence[Moments]) -> Moments:
    """The moments of the union of disjoint sets of samples. For each channel, with n values:

    mean = sum(n mean) / sum(n),  variance = sum(n (variance + (own mean - mean)^2)) / sum(n)
    """
    means = np.array([each.mean for each in moments], "f8")
    counts = np.ones_like(means) * [
        np.broadcast_to(each.count if each.counts is None else each.counts, each.mean.shape)
        for each in moments
    ]
    known = counts.sum(axis=0)
    mean = (counts * means).sum(axis=0) / np.maximum(known, 1)
    about = [each.variance + (each.mean - mean) ** 2 for each in moments]
    variance = ((counts * about).sum(axis=0) / np.maximum(known, 1)).clip(max=1e29)
    count = min(sum(each.count for each in moments), 2**48)
    return Moments(
        count=count,
        mean=mean.astype("f4"),
        variance=variance.astype("f4"),
        counts=None if (known >= count).all() else known.clip(max=count).astype("i8"),
    )


def standardise(values: Array, moments: Moments | None) -> Array:
    """Zero mean and unit variance along the last axis.

    A missing value becomes zero, and so does a channel of which the moments know no value.
    """
    if moments is not None:
        deviation = np.sqrt(moments.variance)
        constant = deviation <= 1e-6 * np.abs(moments.mean) + 1e-15
        values = (values - moments.mean) / np.where(constant, 1, deviation)
        if moments.counts is not None:
            values = np.where(moments.counts > 0, values, 0)
    return np.nan_to_num(values.astype("f4"), copy=False)


def build(descriptions: Sequence[Description]) -> Schema:
    names = sorted({name for site in descriptions for name in site.modalities})
    shapes = {m: next(d.modalities[m] for d in descriptions if m in d.modalities) for m in names}
    moments = {m: [d.moments[m] for d in descriptions if m in d.moments] for m in names}
    return Schema(
        classes=sorted({label for site in descriptions for label in site.classes}),
        multi_label=any(site.multi_label for site in descriptions),
        modalities=shapes,
        moments={name: pool(found) for name, found in moments.items() if found},
    )


def conflicts(
    shapes: Mapping[str, Mapping[str, Shape]], classes: Mapping[str, Iterable[str]]
) -> list[str]:
    """Every way in which sites, given by name, disagree with each other."""
    found = []
    first: dict[str, tuple[str, Shape]] = {}
    for site, modalities in shapes.items():
        for name, shape in modalities.items():
            other, expected = first.setdefault(name, (site, shape))
            if cause := mismatch(shape, expected):
                found.append(f"'{name}' differs between sites '{site}' and '{other}': {cause}.")
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for site, labels in classes.items():
        for label in labels:
            spellings[re.sub(r"\s+", "", label.casefold())].setdefault(label, site)
    for variants in spellings.values():
        if len(variants) > 1:
            listed = " and ".join(f"'{label}' (site '{site}')" for label, site in variants.items())
            found.append(f"The labels {listed} differ only in case or spaces. Use one spelling.")
    for what, count, limit in (
        ("classes", len(spellings), limits.CLASSES),
        ("modalities", len(first), limits.MODALITIES),
    ):
        if count > limit:
            found.append(f"The data has {count} {what}; the limit is {limit}. Merge or drop some.")
    return found


def misfit(site: Description, schema: Schema) -> str | None:
    """Why a late joiner cannot take part, if it cannot."""
    if unknown := sorted(set(site.classes) - set(schema.classes)):
        return f"the run has no class {', '.join(map(repr, unknown))}"
    if site.multi_label and not schema.multi_label:
        return "it has several labels per sample and the run has one"
    for name, shape in site.modalities.items():
        if name not in schema.modalities:
            return f"the run has no modality '{name}'"
        if cause := mismatch(shape, schema.modalities[name]):
            return f"its '{name}' differs from the run's: {cause}"
    return None


def mismatch(shape: Shape, expected: Shape) -> str | None:
    if shape.kind != expected.kind:
        return f"{shape.kind} against {expected.kind}. Give different kinds different names"
    if len(shape.channels) != len(expected.channels):
        counts = f"{len(shape.channels)} against {len(expected.channels)}"
        return f"{counts} channels. Give the same ones everywhere, as NA if need be"
    if shape.kind == "table" and shape.named != expected.named:
        return "only one names its columns, so their order is unknown. Use samples.csv for both"
    if shape.named and expected.named and shape.channels != expected.channels:
        odd = sorted(set(shape.channels) ^ set(expected.channels))
        return f"only one has the columns {', '.join(odd)}. Give the same ones everywhere"
    if shape.length != expected.length and not (shape.ragged or expected.ragged):
        return f"length {shape.length} against {expected.length}. Resample them to one rate"
    if (shape.embedder, shape.width) != (expected.embedder, expected.width):
        return "their embedders or preprocessing are not the same. Install one model everywhere"
    return None


def signature_width(shape: Shape, plan: Plan) -> int:
    if plan.signature_of == "raw" and shape.kind == "signal":
        return shape.length * len(shape.channels)
    if plan.signature_of != "embedder" and shape.kind == "image":
        return 3 * THUMBNAIL**2 if plan.signature_of == "raw" else 512
    return shape.width
