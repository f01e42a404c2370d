"""What sites hold, in lines for a person to read."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from fedsift.common.records import Array
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.schema import agreement, tables
from fedsift.values import Shape

MOST_COLUMNS = 40


def overview(sites: Mapping[str, Samples]) -> Iterator[str]:
    """Describe each site's samples, modalities and classes."""
    shapes = agreement.united([samples.shapes() for samples in sites.values()])
    for name, samples in sites.items():
        yield f"{name}: {_sample_counts(samples)}"
        for modality, column in samples.columns.items():
            if column.present.any():
                yield from _modality(modality, column, shapes[modality])
        yield f"  classes: {_class_counts(samples) or 'none'}"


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
