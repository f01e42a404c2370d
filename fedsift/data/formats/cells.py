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
"""Among words, 'none' is a category like any other."""

_NUMERIC = re.compile(
    r"[-+−(<>≤≥=~'$€£ ]*\.?\d[\d.,'’ \u00a0\u202f]*(?:e[-+]?\d+)?[-%)$€£ ]*", re.IGNORECASE
)
BOUND = re.compile(r"^(?:[<>]=?|[≤≥])\s*(?=[-+−.\d])")
_MEASURE = re.compile(r"^([$€£]?) ?((?:[<>]=? ?)?-?\d[\d.,]*)( ?[%$€£°a-zA-Zµμ]\D{0,9}2?|)$")
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"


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
        if len(parts) == 1:
            return parts[0]
        merged = cls.of([text for part in parts for text in part.texts])
        starts = np.cumsum([0, *(len(part.texts) for part in parts)])
        codes = [merged.codes[at + part.codes] for at, part in zip(starts, parts, strict=False)]
        return cls(merged.texts, np.concatenate([np.zeros(0, "i4"), *codes]))

    def __getitem__(self, row: int) -> str:
        return self.texts[self.codes[row]]

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    @cached_property
    def filled(self) -> list[str]:
        """The distinct texts, but for the empty one."""
        return [*filter(None, self.texts)]

    @cached_property
    def present(self) -> Array:
        """The rows whose cell is not empty."""
        return np.asarray(self.codes != (self.texts.index("") if "" in self.texts else -1))

    def map(self, change: Callable[[str], str]) -> "Words":
        if (changed := [*map(change, self.texts)]) == self.texts:
            return self
        merged = Words.of(changed)
        return Words(merged.texts, merged.codes[self.codes])

    def take(self, rows: Array) -> "Words":
        codes, used = pd.factorize(self.codes[rows])
        return Words([self.texts[code] for code in used.tolist()], codes.astype("i4"))

    def where(self, test: Callable[[str], object]) -> Array:
        return np.array([bool(test(text)) for text in self.texts], bool)[self.codes]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """For each row, the value that stands for its text."""
        return [values[code] for code in self.codes.tolist()]

    def tolist(self) -> list[str]:
        return self.spread(self.texts)

    def mostly(self, test: Callable[[str], object], skip: Iterable[str] = MISSING) -> bool:
        """Whether half of the cells pass, going by the first few hundred texts."""
        skipped, passed, seen = set(skip), 0, 0
        for text, count in zip(self.texts[:300], self.counts[:300].tolist(), strict=True):
            if text.casefold() not in skipped:
                passed, seen = passed + count * bool(test(text)), seen + count
        return 2 * passed >= seen


def is_number(text: str) -> bool:
    """Whether it is meant as a number, well spelled or not."""
    return bool(_NUMERIC.fullmatch(text))


def has_point_groups(texts: Iterable[str]) -> bool:
    """Whether there are points, and every one could mark thousands, as in 1.450."""
    pointed = [text for text in texts if "." in text and is_number(text)]
    return bool(pointed) and all(re.fullmatch(_GROUPED % r"\.", text) for text in pointed)


def without_unit(words: Words, skip: set[str]) -> Words:
    """Bare numbers, if all cells have one unit or currency, as in '78 kg'. Else the same cells."""
    units = set()
    for text in (text for text in words.texts if text.casefold() not in skip):
        if not (match := _MEASURE.fullmatch(text)):
            return words
        units.add((match[1], match[3].strip().casefold()))
    if len(units) != 1 or units == {("", "")}:
        return words
    return words.map(lambda text: _MEASURE.sub(r"\2", text))


class UnclearMarkError(ValueError):
    """The text at this position has a comma or point that may mark decimals or thousands."""


def numbers(texts: Sequence[str], comma_is_usual: bool) -> Array:
    """One column's distinct texts as float64, with NaN for any that is no number."""
    values = np.array(pd.to_numeric(np.asarray(texts, object), errors="coerce"), "f8")
    odd = {at: _plain(texts[at]) for at in np.flatnonzero(np.isnan(values)).tolist()}
    odd = {at: text for at, text in odd.items() if is_number(text)}
    if any("," in text for text in odd.values()):
        odd |= {at: text for at, text in enumerate(texts) if "." in text and at not in odd}
        mark, thousands = _marks(odd, comma_is_usual)
        odd = {at: text.replace(thousands, "").replace(mark, ".") for at, text in odd.items()}
    values[list(odd)] = pd.to_numeric(np.array(list(odd.values()), object), errors="coerce")
    return values


def _plain(text: str) -> str:
    text = BOUND.sub("", unicodedata.normalize("NFKC", text)).replace("−", "-")
    text = re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", text)
    return re.sub(r"^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$", r"-\1\2", text)


def _marks(texts: dict[int, str], comma_is_usual: bool) -> tuple[str, str]:
    """The decimal mark and the thousands separator, if the column as a whole settles them."""
    marked = {at: text for at, text in texts.items() if is_number(text) and "," in text}
    first = next(iter(marked))
    if both := next((t for t in marked.values() if "." in t or t.count(",") > 1), None):
        mark, thousands = ",." if "." in both and both.rfind(",") > both.rfind(".") else ".,"
        whole = re.compile(_GROUPED % re.escape(thousands) + f"({re.escape(mark)}\\d*)?")
        for at, text in texts.items():
            if thousands in text and is_number(text) and not whole.fullmatch(text):
                raise UnclearMarkError(at)
        return mark, thousands
    grouped = all(re.fullmatch(_GROUPED % ",", text) for text in marked.values())
    points = any("." in text and is_number(text) for text in texts.values())
    if points or (grouped and not comma_is_usual):
        raise UnclearMarkError(first)
    return ",", "."
