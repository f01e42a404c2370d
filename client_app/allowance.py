"""How many numbers may leave of a table: a third as many as its training rows hold values.

Fewer equations than unknowns cannot be solved for the rows. A patient with several rows counts
once. Under a secure sum only totals leave, so the federation's rows count; under noise there is no
limit. Scores are counts of test rows, and trained encoders cannot be held to it.
"""

import math
from collections.abc import Mapping

import numpy as np

from client_app.local_data import LocalData
from fedsift.common.records import Array
from fedsift.privacy.small_cells import VALUES_PER_NUMBER, headcounts
from fedsift.schema import tables
from fedsift.storage.site import Spent
from fedsift.storage.store import Store
from fedsift.values import Schema, Terms
from strategies.statistic import Room

WHOLE_SITE = ""
"""In place of a modality, for numbers that are of all of a site's."""


class Allowance:
    def __init__(self, data: LocalData, terms: Terms, store: Store) -> None:
        self._data, self._terms, self._store = data, terms, store
        self._values: dict[str, float] = {}

    def room(self, item: str, schema: Schema | None = None) -> dict[str, Room]:
        """For each modality, what may leave in all, and what is left for this item.

        An item that is asked for again takes its earlier place, after the same items as before.
        """
        spent = self._spent().numbers
        earlier = [*spent.values()][: [*spent, item].index(item)]
        rooms = {}
        for name in self._data.samples.columns:
            total = self._values_in(name, schema) / VALUES_PER_NUMBER
            rooms[name] = Room(total, total - sum(numbers.get(name, 0) for numbers in earlier))
        return rooms

    def whole_site_room(self, item: str) -> float:
        """What is left for numbers that are of all of a site's modalities."""
        lefts = [
            room.left for name, room in self.room(item).items() if name not in self._data.private
        ]
        return min(lefts) if lefts and max(lefts) < math.inf else math.inf

    def admit(
        self, item: str, numbers: Mapping[str, int], schema: Schema | None = None
    ) -> set[str]:
        """Of the modalities with so many numbers each, those that may leave. They are counted.

        The whole site's numbers count against each table, at a site that has nothing else.
        """
        rooms = self.room(item, schema)
        left = {name: room.left for name, room in rooms.items() if room.total < math.inf}
        charged = {name: count for name, count in numbers.items() if count <= left.get(name, -1)}
        admitted = charged.keys() | numbers.keys() - left.keys()
        if WHOLE_SITE in numbers and left.keys() == rooms.keys() - self._data.private:
            together = {name: charged.get(name, 0) + numbers[WHOLE_SITE] for name in left}
            if all(together[name] <= left[name] for name in left):
                charged = together
            else:
                admitted.remove(WHOLE_SITE)

        spent = self._spent()
        if left and spent.numbers.get(item) != charged:
            self._store.save(Spent(numbers=spent.numbers | {item: charged}))
        return admitted

    def count(self, array: Array) -> int:
        """Under masks, the other sites may fill in this one's zeros."""
        return int(np.size(array) if self._terms.masked else np.count_nonzero(array))

    def _spent(self) -> Spent:
        return self._store.find(Spent) or Spent()

    def _values_in(self, modality: str, schema: Schema | None) -> float:
        data = self._data
        is_table = data.samples.columns[modality].kind == "table" and modality not in data.private
        if not is_table or self._terms.noised or not data.reading.is_guarded:
            return math.inf
        if self._terms.masked:
            scale = schema.moments.get(modality) if schema else None
            if schema is None or scale is None:  # the first sums find it
                return math.inf
            return float(scale.channel_counts[_firsts(schema.modalities[modality].channels)].sum())

        if modality not in self._values:
            self._values[modality] = 0
            if modality in data.described.shareable:
                samples = data.described.only([modality])
                table = samples.columns[modality]
                known = table.known[:, _firsts(table.channels)]
                self._values[modality] = float(headcounts(known, samples.units).sum())
        return self._values[modality]


def _firsts(channels: list[str]) -> list[int]:
    """A channel for each column."""
    return [positions[0] for positions in tables.by_column(channels).values()]
