"""Whether sites' data agree, and the schema that follows if they do."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fedsift import limits
from fedsift.errors import UserError
from fedsift.schema import frame, tables
from fedsift.values import Moments, Profile, Schema, Shape, same_rate

Shapes = Mapping[str, Shape]


def build(sites: Sequence[Profile], framed: bool) -> Schema:
    """The schema of these sites. If `framed`, embeddings are mapped into the frame's space."""
    shapes = united([site.modalities for site in sites])
    for name, shape in shapes.items():
        if shape.flexible and not shape.channels:
            raise UserError(
                f"No site may name a category of '{name}': each is private, or has fewer samples"
                " than min-class-size. Add samples, or name its columns in 'ignore'."
            )
    if framed:
        shapes = {name: frame.framed(shape, len(shapes)) for name, shape in shapes.items()}

    classes = sorted({label for site in sites for label in site.classes})
    site_moments = [moments_of(site, shapes, len(classes)) for site in sites]
    site_wide = [site.wide for site in sites]
    moments, wide = {}, {}
    for name in shapes:
        if counted := _counting(sites, site_moments, name):
            moments[name] = frame.build(counted)
        if counted := _counting(sites, site_wide, name):
            wide[name] = frame.pool(counted)
    multi_label = any(site.multi_label for site in sites)
    return Schema(
        classes=classes, multi_label=multi_label, modalities=shapes, moments=moments, wide=wide
    )


def _counting(
    sites: Sequence[Profile], moments: Sequence[Mapping[str, Moments]], modality: str
) -> list[Moments]:
    """The moments that count for the frame: the labelled sites', unless only others have any."""
    labelled, unlabelled = [], []
    for site, by_modality in zip(sites, moments, strict=True):
        if modality in by_modality and site.n_train:
            labelled.append(by_modality[modality])
        elif modality in by_modality:
            unlabelled.append(by_modality[modality])
    return labelled or unlabelled


def united(sites: Sequence[Shapes]) -> dict[str, Shape]:
    """Each modality's shape in the federation. A table has every site's columns and categories."""
    result = {}
    for name in sorted({name for site in sites for name in site}):
        shapes = [site[name] for site in sites if name in site]
        common = max(shapes, key=lambda shape: shape.rate > 0)
        if len({shape.unit for shape in shapes}) > 1:
            common = common.but(unit="")
        if common.flexible:
            channels = sorted({channel for shape in shapes for channel in shape.channels})
            channels = channels[: limits.CHANNELS]
            if set(channels) != set(common.channels):
                common = common.but(channels=channels, width=len(channels))
        result[name] = common
    return result


def moments_of(site: Profile, shapes: Shapes, classes: int) -> dict[str, Moments]:
    """A site's moments over the federation's channels, as partial unless it has every class."""
    aligned = {}
    for name, moments in site.moments.items():
        if shapes[name].flexible:
            channels = site.modalities[name].channels
            moments = tables.aligned_moments(moments, channels, shapes[name].channels)
        aligned[name] = moments.but(partial=site.n_classes < classes)
    return aligned


def conflicts(shapes: Mapping[str, Shapes], classes: Mapping[str, Iterable[str]]) -> list[str]:
    """Every way in which sites, given by name, disagree with each other."""
    causes = []
    first_seen: dict[str, tuple[str, Shape]] = {}
    for site, modalities in shapes.items():
        for name, shape in modalities.items():
            other, expected = first_seen.setdefault(name, (site, shape))
            if cause := mismatch(shape, expected):
                causes.append(f"'{name}' differs between sites '{site}' and '{other}': {cause}.")
            elif shape.rate and not expected.rate:
                first_seen[name] = site, shape
    causes += _column_conflicts(shapes)

    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for site, labels in classes.items():
        for label in labels:
            spellings[letters_of(label)].setdefault(label, site)
    for variants in spellings.values():
        if len(variants) > 1:
            listed = " and ".join(f"'{label}' (site '{site}')" for label, site in variants.items())
            causes.append(
                f"The labels {listed} differ only in case, spaces or a period. Use one spelling."
            )

    for what, count, limit in (
        ("classes", len(spellings), limits.CLASSES),
        ("modalities", len(first_seen), limits.MODALITIES),
    ):
        if count > limit:
            causes.append(f"The data has {count} {what}; the limit is {limit}. Merge or drop some.")
    return causes


def letters_of(label: str) -> str:
    return re.sub(r"\s+|(?<=[^\W\d])\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _column_conflicts(shapes: Mapping[str, Shapes]) -> Iterator[str]:
    """Columns that one site reads as another kind of thing than another site does."""
    readings: dict[str, dict[str, str]] = defaultdict(dict)
    channels = set()
    for site, modalities in shapes.items():
        for name, shape in modalities.items():
            channels |= {(name, channel) for channel in shape.channels}
            if shape.kind == "text":
                readings[name].setdefault("text", site)
            elif shape.flexible:  # under noise, a site does not tell which are categories
                for column, kind in _column_kinds(shape.channels).items():
                    readings[column].setdefault("either" if shape.probed else kind, site)

    for column, sites in readings.items():
        if len(sites) > 1 and ("text" in sites or "either" not in sites):
            both = " and ".join(
                f"{kind.replace('either', 'categories')} at '{site}'"
                for kind, site in sites.items()
            )
            remedy = f"Set text={column} or" if "text" in sites else "Write it one way, or set"
            yield f"Column '{column}' is read as {both}. {remedy} categories={column}."
    if len(channels) > limits.CHANNELS:
        yield f"The sites have {len(channels)} channels in all; the limit is {limits.CHANNELS}."


def _column_kinds(channels: list[str]) -> dict[str, str]:
    """For each column of a table: whether it holds numbers, categories, or either."""
    kinds = {}
    for column, positions in tables.by_column(channels).items():
        is_category = [bool(tables.category_of(channels[position])) for position in positions]
        if all(is_category):
            kinds[column] = "categories"
        else:
            kinds[column] = "either" if any(is_category) else "numbers"
    return kinds


def misfit(site: Profile, schema: Schema) -> str | None:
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
    """Why two shapes of one modality do not go together, if they do not."""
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
        unshared = sorted(set(shape.channels) ^ set(expected.channels))
        return f"only one has the columns {', '.join(unshared)}. Give the same ones everywhere"
    if shape.rate and expected.rate and not same_rate(shape.rate, expected.rate):
        rates = f"{shape.rate:g} Hz against {expected.rate:g} Hz"
        return f"{rates}. Set rate={min(shape.rate, expected.rate):g} to resample them"
    if shape.length != expected.length and not (shape.ragged or expected.ragged):
        return f"length {shape.length} against {expected.length}. Resample them to one rate"
    if (shape.embedder, shape.width) != (expected.embedder, expected.width):
        return "their embedders or preprocessing are not the same. Install one model everywhere"
    return None
