"""Whether sites' data agree, and the schema that follows if they do."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fedsift import limits
from fedsift.errors import UserError
from fedsift.protocol import Description
from fedsift.schema import frame, tables
from fedsift.values import Moments, Plan, Schema, Shape, same_rate

THUMBNAIL = 32
"""The side to which images shrink for signatures that are not made by the embedder."""


def build(descriptions: Sequence[Description], plan: Plan) -> Schema:
    """Sites without labels have no part in the frame, unless only they have the modality."""
    names = list(shapes := united([site.modalities for site in descriptions]))
    if empty := [name for name, shape in shapes.items() if shape.flexible and not shape.channels]:
        raise UserError(
            f"No site may name a category of '{empty[0]}': each is private, or has fewer samples"
            " than min-class-size. Add samples, or name its columns in 'ignore'."
        )
    if plan.signature == "sums":
        shapes = {m: shape.but(frame_width=frame.width(shape)) for m, shape in shapes.items()}

    def counting(held: list[tuple[Description, Moments | None]]) -> list[Moments]:
        labelled = [each for site, each in held if each and site.n_train]
        return labelled or [each for _, each in held if each]

    classes = sorted({label for site in descriptions for label in site.classes})
    marked = [(site, moments_of(site, shapes, len(classes))) for site in descriptions]
    moments = {m: counting([(site, own.get(m)) for site, own in marked]) for m in names}
    wide = {m: counting([(d, d.wide.get(m)) for d in descriptions]) for m in names}
    return Schema(
        classes=classes,
        multi_label=any(site.multi_label for site in descriptions),
        modalities=shapes,
        moments={name: frame.build(found) for name, found in moments.items() if found},
        wide={name: frame.pool(found) for name, found in wide.items() if found},
    )


def united(sites: Sequence[Mapping[str, Shape]]) -> dict[str, Shape]:
    """Each modality's shape in the federation. A table has every site's columns and categories."""
    found = {}
    for name in sorted({name for site in sites for name in site}):
        shapes = [site[name] for site in sites if name in site]
        units = {shape.unit for shape in shapes}
        shape = max(shapes, key=lambda shape: shape.rate > 0)
        found[name] = shape = shape if len(units) == 1 else shape.but(unit="")
        if shape.flexible:
            channels = sorted({c for each in shapes for c in each.channels})[: limits.CHANNELS]
            same = set(channels) == set(shape.channels)
            found[name] = shape if same else shape.but(channels=channels, width=len(channels))
    return found


def moments_of(site: Description, shapes: Mapping[str, Shape], classes: int) -> dict[str, Moments]:
    """Over the federation's channels, and marked as partial unless the site has every class."""
    return {
        name: (
            tables.aligned_moments(each, site.modalities[name].channels, shapes[name].channels)
            if shapes[name].flexible
            else each
        ).but(partial=site.n_classes < classes)
        for name, each in site.moments.items()
    }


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
            elif shape.rate and not expected.rate:
                first[name] = site, shape
    found += _column_conflicts(shapes)
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for site, labels in classes.items():
        for label in labels:
            spellings[_letters(label)].setdefault(label, site)
    for variants in spellings.values():
        if len(variants) > 1:
            listed = " and ".join(f"'{label}' (site '{site}')" for label, site in variants.items())
            found.append(
                f"The labels {listed} differ only in case, spaces or a period. Use one spelling."
            )
    for what, count, limit in (
        ("classes", len(spellings), limits.CLASSES),
        ("modalities", len(first), limits.MODALITIES),
    ):
        if count > limit:
            found.append(f"The data has {count} {what}; the limit is {limit}. Merge or drop some.")
    return found


def _letters(label: str) -> str:
    return re.sub(r"\s+|(?<=[^\W\d])\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _column_conflicts(shapes: Mapping[str, Mapping[str, Shape]]) -> Iterable[str]:
    """Columns that one site reads as another kind of thing than another site does."""
    readings: dict[str, dict[str, str]] = defaultdict(dict)
    channels = set()
    for site, modalities in shapes.items():
        for name, shape in modalities.items():
            if shape.kind == "text":
                readings[name].setdefault("text", site)
            channels |= {(name, channel) for channel in shape.channels}
            for column, positions in tables.by_column(shape.channels * shape.flexible).items():
                worded = {bool(tables.category_of(shape.channels[at])) for at in positions}
                kind = "either" if len(worded) > 1 else "categories" if worded.pop() else "numbers"
                readings[column].setdefault(kind, site)
    for column, kinds in readings.items():
        if len(kinds) > 1 and ("text" in kinds or "either" not in kinds):
            both = " and ".join(
                f"{k.replace('either', 'categories')} at '{s}'" for k, s in kinds.items()
            )
            remedy = f"Set text={column} or" if "text" in kinds else "Write it one way, or set"
            yield f"Column '{column}' is read as {both}. {remedy} categories={column}."
    if len(channels) > limits.CHANNELS:
        yield f"The sites have {len(channels)} channels in all; the limit is {limits.CHANNELS}."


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
    if shape.flexible and expected.flexible:
        return None
    if len(shape.channels) != len(expected.channels):
        counts = f"{len(shape.channels)} against {len(expected.channels)}"
        return f"{counts} channels. Give the same ones everywhere, as NA if need be"
    if shape.kind == "table" and shape.named != expected.named:
        return "only one names its columns, so their order is unknown. Use samples.csv for both"
    if shape.named and expected.named and shape.channels != expected.channels:
        odd = sorted(set(shape.channels) ^ set(expected.channels))
        return f"only one has the columns {', '.join(odd)}. Give the same ones everywhere"
    if shape.rate and expected.rate and not same_rate(shape.rate, expected.rate):
        rates = f"{shape.rate:g} Hz against {expected.rate:g} Hz"
        return f"{rates}. Set rate={min(shape.rate, expected.rate):g} to resample them"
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
