"""Whether sites' data agree, and the schema that follows if they do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fedsift import frame, limits
from fedsift.protocol import Description, Moments, Plan, Schema, Shape

THUMBNAIL = 32
"""The side to which images shrink for signatures that are not made by the embedder."""


def build(descriptions: Sequence[Description], plan: Plan) -> Schema:
    """Sites without labels have no part in the frame, unless only they have the modality."""
    names = sorted({name for site in descriptions for name in site.modalities})
    shapes = {m: next(d.modalities[m] for d in descriptions if m in d.modalities) for m in names}
    if plan.signature == "sums":
        shapes = {m: shape.but(frame_width=frame.width(shape)) for m, shape in shapes.items()}

    def counting(held: list[tuple[Description, Moments | None]]) -> list[Moments]:
        labelled = [each for site, each in held if each and site.n_train]
        return labelled or [each for _, each in held if each]

    classes = sorted({label for site in descriptions for label in site.classes})
    marked = [(site, site.moments_among(len(classes))) for site in descriptions]
    moments = {m: counting([(site, own.get(m)) for site, own in marked]) for m in names}
    wide = {m: counting([(d, d.wide.get(m)) for d in descriptions]) for m in names}
    return Schema(
        classes=classes,
        multi_label=any(site.multi_label for site in descriptions),
        modalities=shapes,
        moments={name: frame.build(found) for name, found in moments.items() if found},
        wide={name: frame.pool(found) for name, found in wide.items() if found},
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
    return shape.size
