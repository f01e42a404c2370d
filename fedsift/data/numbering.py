"""Naming rows by number, giving equal keys equal numbers, and grouping rows by those."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.records import Array


@dataclass(frozen=True, eq=False)
class Numbered(Sequence[str]):
    """A stem and a number for each sample, such as "day.csv:128", joined only when asked for."""

    stems: list[str]
    numbers: Array
    stem_indices: Array | None = None
    """Each sample's index in `stems`, if there are several."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Any:
        indices = None if self.stem_indices is None else self.stem_indices[rows]
        if isinstance(rows, int | np.integer):
            return f"{self.stems[indices or 0]}{self.numbers[rows]}"
        return Numbered(self.stems, self.numbers[rows], indices)


def numbered(keys: Collection[Hashable]) -> Array:
    """A number for each key, counted from zero in the order in which the keys first appear."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.fromiter(map(numbers.__getitem__, keys), int, len(keys))


def jointly_numbered(numberings: Iterable[Array], count: int) -> Array:
    """A number for each of `count` rows, counted from zero, equal where all numberings are."""
    joint = np.zeros(count, int)
    for numbers in numberings:
        codes = pd.factorize(numbers)[0]
        joint = pd.factorize(joint * count + codes)[0] if joint.any() else codes
    return joint


def rows_by(numbers: Array) -> list[Array]:
    """The rows that share each number, in the order in which the numbers first appear."""
    codes = pd.factorize(numbers)[0]
    ends = np.cumsum(np.bincount(codes))[:-1]
    return np.split(np.argsort(codes, kind="stable"), ends) if len(codes) else []
