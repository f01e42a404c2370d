"""A column's cells as text, and the numbers that people mean by them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.records import Array

MISSING = {
    *("", "na", "n/a", "nan", "nat", "<na>", "null", "-", "--", ".", "?"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
}
NO_NUMBER = MISSING | {"none"}
"""What is missing in a column of numbers. Among words, 'none' is a category like any other."""

_NUMERIC = re.compile(
    r"[-+−(<>≤≥=~'$€£ ]*\.?\d[\d.,'’ \u00a0\u202f]*(?:e[-+]?\d+)?[-%)$€£ ]*", re.IGNORECASE
)
BOUND = re.compile(r"^(?:[<>]=?|[≤≥])\s*(?=[-+−.\d])")
MEASURE = re.compile(r"^([$€£]?) ?((?:[<>]=? ?)?-?\d[\d.,]*)( ?[%$€£°a-zA-Zµμ]\D{0,9}2?|)$")
"""A currency before a number, the number, and a unit after it."""
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"
"""A whole number with thousands separators. `%s` is the separator."""


@dataclass(frozen=True)
class Words:
    """Cells as codes into their distinct texts, so that each text is worked on once."""

    texts: list[str]
    codes: Array

    @classmethod
    def of(cls, cells: Sequence[str] | Array) -> "Words":
        codes, texts = pd.factorize(np.asarray(cells, object))
        return cls(texts.tolist(), codes.astype("i4"))

    @classmethod
    def joined(cls, parts: Sequence["Words"]) -> "Words":
        """Concatenate the parts' rows."""
        if len(parts) == 1:
            return parts[0]
        merged = cls.of([text for part in parts for text in part.texts])
        starts = np.cumsum([0, *(len(part.texts) for part in parts)])
        pairs = zip(starts, parts, strict=False)
        codes = [merged.codes[start + part.codes] for start, part in pairs]
        return cls(merged.texts, np.concatenate([np.zeros(0, "i4"), *codes]))

    def __getitem__(self, row: int) -> str:
        return self.texts[self.codes[row]]

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    @cached_property
    def filled(self) -> list[str]:
        """The distinct texts, but for the empty one."""
        return list(filter(None, self.texts))

    @cached_property
    def present(self) -> Array:
        """For each row, whether its cell is not empty."""
        empty = self.texts.index("") if "" in self.texts else -1
        return np.asarray(self.codes != empty)

    @property
    def change_rate(self) -> float:
        """The share of the rows that differ from the one before."""
        return np.count_nonzero(np.diff(self.codes)) / len(self.codes)

    def map(self, change: Callable[[str], str]) -> "Words":
        """Change each text, and merge those that become equal."""
        changed = list(map(change, self.texts))
        if changed == self.texts:
            return self
        merged = Words.of(changed)
        return Words(merged.texts, merged.codes[self.codes])

    def take(self, rows: Array) -> "Words":
        codes, used = pd.factorize(self.codes[rows])
        return Words([self.texts[code] for code in used.tolist()], codes.astype("i4"))

    def where(self, test: Callable[[str], object]) -> Array:
        """For each row, whether its text passes the test."""
        return np.array([bool(test(text)) for text in self.texts], bool)[self.codes]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """For each row, the value that stands for its text."""
        return [values[code] for code in self.codes.tolist()]

    def tolist(self) -> list[str]:
        return self.spread(self.texts)

    def mostly(self, test: Callable[[str], object], skip: Iterable[str] = MISSING) -> bool:
        """Whether half of the cells pass, going by the first few hundred texts."""
        skipped = set(skip)
        passed = seen = 0
        for text, count in zip(self.texts[:300], self.counts[:300].tolist(), strict=True):
            if text.casefold() not in skipped:
                seen += count
                if test(text):
                    passed += count
        return 2 * passed >= seen


def is_number(text: str) -> bool:
    """Whether a text is meant as a number, well spelled or not."""
    return bool(_NUMERIC.fullmatch(text))


def has_point_groups(texts: Iterable[str]) -> bool:
    """Whether there are points, and every one could mark thousands, as in 1.450."""
    pointed = [text for text in texts if "." in text and is_number(text)]
    return bool(pointed) and all(re.fullmatch(_GROUPED % r"\.", text) for text in pointed)


def without_unit(words: Words, skip: set[str]) -> Words:
    """Strip the unit or currency, as in '78 kg', if all cells outside `skip` have the same one."""
    units = set()
    for text in words.texts:
        if text.casefold() in skip:
            continue
        match = MEASURE.fullmatch(text)
        if not match:
            return words
        units.add((match[1], match[3].strip().casefold()))
    if len(units) != 1 or units == {("", "")}:
        return words
    return words.map(lambda text: MEASURE.sub(r"\2", text))


class UnclearMarkError(ValueError):
    """The text at this position has a comma or point that may mark decimals or thousands."""


def numbers(texts: Sequence[str], comma_is_usual: bool) -> Array:
    """Parse one column's distinct texts as float64, with NaN for any that is no number."""
    values = np.array(pd.to_numeric(np.asarray(texts, object), errors="coerce"), "f8")
    failed = np.flatnonzero(np.isnan(values)).tolist()
    retry = {index: _simplified(texts[index]) for index in failed}
    retry = {index: text for index, text in retry.items() if is_number(text)}
    if any("," in text for text in retry.values()):
        for index, text in enumerate(texts):
            if "." in text:  # beside commas, it may mark thousands
                retry.setdefault(index, text)
        decimal, thousands = _marks(retry, comma_is_usual)
        for index, text in retry.items():
            retry[index] = text.replace(thousands, "").replace(decimal, ".")
    values[list(retry)] = pd.to_numeric(np.array(list(retry.values()), object), errors="coerce")
    return values


def check_each_alone(texts: Sequence[str], values: Array, comma_is_usual: bool) -> None:
    """Raise UnclearMarkError if a text has its value only thanks to the others in its column."""
    for index, text in enumerate(texts):
        if re.fullmatch(_GROUPED % "[.,]", _simplified(text)):
            try:
                is_clear = numbers([text], comma_is_usual)[0] == values[index]
            except UnclearMarkError:
                is_clear = False
            if not is_clear:
                raise UnclearMarkError(index)


def _simplified(text: str) -> str:
    """Drop a bound's sign and the gaps between thousands. Write (5) and 5- as -5."""
    text = BOUND.sub("", unicodedata.normalize("NFKC", text)).replace("−", "-")
    text = re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", text)
    return re.sub(r"^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$", r"-\1\2", text)


def _marks(texts: dict[int, str], comma_is_usual: bool) -> tuple[str, str]:
    """The decimal mark and the thousands separator, if the column as a whole settles them."""
    numeric = {index: text for index, text in texts.items() if is_number(text)}
    with_comma = {index: text for index, text in numeric.items() if "," in text}
    decisive = next(
        (text for text in with_comma.values() if "." in text or text.count(",") > 1), ""
    )
    if decisive:
        comma_is_last = "." in decisive and decisive.rfind(",") > decisive.rfind(".")
        decimal, thousands = (",", ".") if comma_is_last else (".", ",")
        well_formed = re.compile(_GROUPED % re.escape(thousands) + f"({re.escape(decimal)}\\d*)?")
        for index, text in numeric.items():
            if thousands in text and not well_formed.fullmatch(text):
                raise UnclearMarkError(index)
        return decimal, thousands
    may_be_thousands = all(re.fullmatch(_GROUPED % ",", text) for text in with_comma.values())
    has_points = any("." in text for text in numeric.values())
    if has_points or (may_be_thousands and not comma_is_usual):
        raise UnclearMarkError(next(iter(with_comma)))
    return ",", "."
