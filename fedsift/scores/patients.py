"""The table of the patients by site, from the counts and scales that sites send anyway."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from fedsift.common.words import in_counting_order
from fedsift.schema import agreement, frame, tables
from fedsift.values import Moments, Profile, Schema

ALL = "all sites"
MOST_SITES = 200
MOST_ROWS = 400
"""With more sites it has only the totals, and with more channels there is none."""


class PatientTable:
    """Each row has a characteristic, a level, a measure, and a cell for all sites and for each."""

    def __init__(self, sites: list[str], fewest: int) -> None:
        self._sites, self._fewest = sites, fewest
        self._rows: list[list[str]] = []
        self._labels: list[list[str]] = []

    @classmethod
    def of(cls, schema: Schema, profiles: Mapping[str, Profile], fewest: int) -> Self | None:
        """None without a table that has named columns."""
        shape, overall = schema.modalities.get("table"), schema.moments.get("table")
        if not (shape and shape.flexible and overall) or len(shape.channels) > MOST_ROWS:
            return None
        scales = {}
        for name in in_counting_order(profiles):
            profile = profiles[name]
            moments = agreement.moments_of(profile, schema.modalities, len(schema.classes))
            if profile.n_train and "table" in moments:
                scales[name] = moments["table"]
        if scales:
            overall = frame.pool([*scales.values()])
        shown = scales if 1 < len(scales) <= MOST_SITES else {}
        table = cls([*shown], fewest)
        table._rows = [*table._columns(shape.channels, [overall, *shown.values()])]
        return table

    def add_classes(
        self, title: str, classes: list[str], counts: Mapping[str, Mapping[int, int]]
    ) -> None:
        """`counts` are by site, and then by the class's position."""
        by_site = {
            site: [known.get(at, 0) for at in range(len(classes))] for site, known in counts.items()
        }
        if not any(map(any, by_site.values())):
            return
        columns = [np.sum([*by_site.values()], axis=0), *(by_site[site] for site in self._sites)]
        for index, label in enumerate(classes[:MOST_ROWS]):
            cells = [self._share(column[index], sum(column)) for column in columns]
            self._labels.append([title, label, "n (%)", *cells])

    def add_outcome(self, title: str, task: str, overall: Mapping[str, Any]) -> None:
        scales = [overall, *(overall["sites"].get(site, {"samples": 0}) for site in self._sites)]

        def cells(cell: Callable[[Mapping[str, Any]], str]) -> list[str]:
            return [cell(scale) if scale["samples"] else "" for scale in scales]

        means = cells(lambda scale: _mean(scale["mean"], scale["deviation"]))
        self._labels.append(
            [title if task == "regression" else "time followed", "", "mean (SD)", *means]
        )
        if task == "survival":
            shares = cells(lambda scale: self._share(scale["events"], scale["samples"]))
            self._labels.append([title, "event", "n (%)", *shares])

    def entry(self) -> dict[str, Any]:
        counts, *rows = self._rows
        header = ["characteristic", "level", "measure", ALL, *self._sites]
        return {"header": header, "rows": [counts, *self._labels, *rows], "fewest": self._fewest}

    def _columns(self, channels: list[str], scales: list[Moments]) -> Iterator[list[str]]:
        yield ["rows", "", "n", *(str(scale.count) for scale in scales)]
        is_binary = frame.is_binary(scales[0])
        for column, positions in tables.by_column(channels).items():
            for position in positions:
                figures = [
                    (
                        float(scale.mean[position]),
                        float(scale.variance[position]),
                        int(scale.channel_counts[position]),
                    )
                    for scale in scales
                ]
                level = tables.category_of(channels[position])
                if level or (is_binary[position] and figures[0][1] > 0):
                    lower = 0 if level else np.floor(figures[0][0])
                    cells = [
                        self._share((mean - lower) * count, count) for mean, _, count in figures
                    ]
                    yield [column, level or f"{lower + 1:g}", "n (%)", *cells]
                else:
                    cells = [
                        _mean(mean, (variance * count / max(count - 1, 1)) ** 0.5) if count else ""
                        for mean, variance, count in figures
                    ]
                    yield [column, "", "mean (SD)", *cells]
            if all(tables.category_of(channels[position]) for position in positions):
                known = [int(scale.channel_counts[positions[0]]) for scale in scales]
                others = [
                    round(count * (1 - float(scale.mean[positions].sum())))
                    for scale, count in zip(scales, known, strict=True)
                ]
                if others[0] > 0:
                    yield [column, "rare ones", "n (%)", *map(self._share, others, known)]
            missing = [scale.count - int(scale.channel_counts[positions[0]]) for scale in scales]
            if any(missing):
                pairs = zip(missing, scales, strict=True)
                cells = [self._share(gaps, scale.count) if gaps else "0" for gaps, scale in pairs]
                yield [column, "missing", "n (%)", *cells]

    def _share(self, count: float, among: int) -> str:
        """A site blanks a value that few have, so none and all stand for a few more or fewer."""
        count = round(count)
        if not among:
            return ""
        if count < self._fewest:
            return f"<{self._fewest}"
        if 0 < among - count < self._fewest:
            return f">{among - self._fewest}"
        return f"{count} ({100 * count / among:.1f})"


def _mean(mean: float, deviation: float) -> str:
    """To the second or third digit of the deviation."""
    decimals = int(np.clip(2 - np.floor(np.log10(deviation or abs(mean) or 1) + 0.3), 0, 12))
    return f"{mean:.{decimals}f} ({deviation:.{decimals}f})".replace("-", "−")
