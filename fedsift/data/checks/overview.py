"""How sites are read and what they hold, in lines for a person to read."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import some, table
from fedsift.data.columns import Column
from fedsift.data.samples import VALUE, Samples
from fedsift.schema import agreement, tables
from fedsift.values import ReadingPlan, Role, Shape

MOST_COLUMNS = 40
MOST_PLANS = 5
_TITLES: dict[Role, str] = {
    "sample": "a sample",
    "site": "the site",
    "label": "the label",
    "follow-up": "the time followed",
    "class": "the classes",
    "group": "the group",
    "split": "the split",
    "id": "a sample's name",
    "clock": "the clock",
    "start": "a label's start",
    "end": "a label's end",
    "duration": "a label's length",
    "sensor": "the sensor",
    "channel": "input '{}'",
    "numbers": "input, as numbers",
    "categories": "input, as categories",
    "text": "input, as text",
    "audio": "input, as sound",
    "blanks": "input, left empty",
    "table": "input, as a table",
    "signal": "input, as a signal",
    "image": "input, as an image",
    "unused": "left out",
}


def plans(sites: Mapping[str, Samples]) -> Iterator[str]:
    """Describe each plan once, under the sites that have it."""
    holders = defaultdict(list)
    for name, samples in sites.items():
        holders[table(_plan_rows(samples.plan))].append(name)
    for text, names in [*holders.items()][:MOST_PLANS]:
        if any(sites[name].plan.decisions for name in names):
            yield f"At {some(names)}:"
            yield from (f"  {line}" for line in text.splitlines())
    if len(holders) > MOST_PLANS:
        yield f"There are {len(holders) - MOST_PLANS} more plans. Check one site to see its own."


def _plan_rows(plan: ReadingPlan) -> list[list[str]]:
    alike = defaultdict(list)
    for each in sorted(plan.decisions, key=lambda each: [*_TITLES].index(each.role)):
        title = _TITLES[each.role].format(each.modality)
        alike[title, each.reason, each.setting].append(each.name)
    rows = [["what", "is", "why", "changed by"]]
    rows += [[title, some(names, 5)[:70], *why] for (title, *why), names in alike.items()]
    if not any(decision.role == "group" for decision in plan.decisions):
        rows.append(
            ["the group", "none", "so each sample stands alone", "group-column, file-names"]
        )
    return rows


def overview(sites: Mapping[str, Samples]) -> Iterator[str]:
    """Describe each site's samples, modalities and classes."""
    shapes = agreement.united([samples.shapes() for samples in sites.values()])
    for name, samples in sites.items():
        yield f"{name}: {_sample_counts(samples)}"
        for modality, column in samples.columns.items():
            if column.present.any():
                yield from _modality(modality, column, shapes[modality])
        if samples.classes != [VALUE] or samples.outcomes is None:
            yield f"  classes: {_class_counts(samples) or 'none'}"
        if samples.outcomes is not None and samples.classes:
            title = "label" if samples.classes == [VALUE] else "time followed"
            yield f"  {title}: {_range(samples.outcomes)}"


def _sample_counts(samples: Samples) -> str:
    text = (
        f"{len(samples)} samples, {len(samples.train_rows)} to train on and"
        f" {len(samples.test_rows)} to test"
    )
    if len(samples.unlabelled_rows):
        text += f"; {len(samples.unlabelled_rows)} unlabelled"
    if samples.groups:
        text += f"; {len(set(samples.groups) - {''})} groups"
    return text


def _class_counts(samples: Samples) -> str:
    counts: Counter[str] = Counter()
    for labels, count in Counter(samples.labels).items():
        counts.update(dict.fromkeys(labels, count))
    return ", ".join(f"{label} {counts[label]}" for label in sorted(counts))


def _modality(name: str, column: Column, common: Shape) -> Iterator[str]:
    """A line for a modality, and one for each named column that its table has at any site."""
    shape = column.shape()
    positions = tables.by_column(column.channels)
    titles = list(positions)
    if shape.flexible and common.flexible:
        titles = list(tables.by_column(common.channels))
    text = str(column.kind)
    if column.kind == "signal":
        about = "about " if shape.ragged else ""
        text += f", {about}{shape.length} x {len(column.channels)}"
        if shape.rate:
            text += f" at {shape.rate:g} Hz"
    elif column.kind == "table":
        text += f", {len(titles)} columns"
    if column.channels and not shape.flexible:
        text += f", {_range(column.readings(np.flatnonzero(column.present)))}"
    if absent := int((~column.present).sum()):
        text += f"; missing in {absent} samples"
    yield f"  {name}: {text}"
    if not shape.flexible:
        return
    for title in titles[:MOST_COLUMNS]:
        chosen = positions.get(title, [])
        channels = [column.channels[position] for position in chosen]
        yield f"    {title}: {_table_column(column.values[:, chosen], channels)}"
    if len(titles) > MOST_COLUMNS:
        yield f"    and {len(titles) - MOST_COLUMNS} more"


def _table_column(values: Array, channels: list[str]) -> str:
    """A column's range or its commonest categories, and how much of it is missing."""
    if not channels:
        return "100 % missing"
    if any(map(tables.category_of, channels)):
        counts = zip(np.nansum(values, axis=0, dtype="f8"), channels, strict=True)
        categories = [
            f"{tables.category_of(channel) or 'yes'} {count:.0f}"
            for count, channel in sorted(counts, reverse=True)
        ]
        text = ", ".join(categories[:8])
        if len(categories) > 8:
            text += f" and {len(categories) - 8} more"
    else:
        text = _range(values)
    if missing := np.isnan(values[:, 0]).mean():
        text += f"; {100 * missing:.3g} % missing"
    return text


def _range(values: Array) -> str:
    return f"{np.fmin.reduce(values, axis=None):.6g} to {np.fmax.reduce(values, axis=None):.6g}"
