"""What sites hold, in lines for a person to read."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from fedsift.common.records import Array
from fedsift.data.samples import Column, Samples
from fedsift.schema import agreement, tables
from fedsift.values import Shape

MOST_COLUMNS = 40


def overview(sites: Mapping[str, Samples]) -> Iterator[str]:
    shapes = agreement.united(
        [{m: c.shape() for m, c in s.columns.items() if c.present.any()} for s in sites.values()]
    )
    for name, samples in sites.items():
        train, test, others = map(
            len, (samples.train_rows, samples.test_rows, samples.unlabelled_rows)
        )
        yield (
            f"{name}: {len(samples)} samples, {train} to train on and {test} to test"
            + f"; {others} unlabelled" * bool(others)
            + (f"; {len(set(samples.groups) - {''})} groups" if samples.groups else "")
        )
        for modality, column in samples.columns.items():
            if column.present.any():
                yield from _modality(modality, column, shapes[modality])
        counts: Counter[str] = Counter()
        for labels, count in Counter(samples.labels).items():
            counts.update(dict.fromkeys(labels, count))
        listed = ", ".join(f"{label} {counts[label]}" for label in sorted(counts))
        yield f"  classes: {listed or 'none'}"


def _modality(name: str, column: Column, common: Shape) -> Iterator[str]:
    shape, text = column.shape(), str(column.kind)
    own = tables.by_column(column.channels)
    names = list(tables.by_column(common.channels) if shape.flexible and common.flexible else own)
    if column.kind == "signal":
        text += f", {'about ' * shape.ragged}{shape.length} x {len(column.channels)}"
        text += f" at {shape.rate:g} Hz" * bool(shape.rate)
    elif column.kind == "table":
        text += f", {len(names)} columns"
    if column.channels and not shape.flexible:
        text += f", {_range(column.readings(np.flatnonzero(column.present)))}"
    absent = int((~column.present).sum())
    yield f"  {name}: {text}" + f"; missing in {absent} samples" * bool(absent)
    for each in names[:MOST_COLUMNS] if shape.flexible else ():
        channels = [column.channels[at] for at in own.get(each, [])]
        yield f"    {each}: {_column(column.values[:, own.get(each, [])], channels)}"
    if shape.flexible and len(names) > MOST_COLUMNS:
        yield f"    and {len(names) - MOST_COLUMNS} more"


def _column(values: Array, channels: list[str]) -> str:
    if not channels:
        return "100 % missing"
    missing = np.isnan(values[:, 0]).mean()
    if any(map(tables.category_of, channels)):
        counts = zip(np.nansum(values, axis=0, dtype="f8"), channels, strict=True)
        each = [
            f"{tables.category_of(name) or 'yes'} {n:.0f}"
            for n, name in sorted(counts, reverse=True)
        ]
        text = ", ".join(each[:8]) + f" and {len(each) - 8} more" * (len(each) > 8)
    else:
        text = _range(values)
    return text + f"; {100 * missing:.3g} % missing" * bool(missing)


def _range(values: Array) -> str:
    return f"{np.fmin.reduce(values, axis=None):.6g} to {np.fmax.reduce(values, axis=None):.6g}"
