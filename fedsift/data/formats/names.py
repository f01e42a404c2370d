"""Names, labels and codes as people type them, and the files that a folder's owner means."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import is_named
from fedsift.data.samples import Labels
from fedsift.schema import tables
from fedsift.values import Reading

_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "dicomdir")
BRACKETED_UNIT = re.compile(r"\s*[(\[](.*)[)\]]\s*$")


def missing_codes(column: str, reading: Reading) -> set[str]:
    """What the `missing` setting declares for this column."""
    pairs = (entry.rpartition(":") for entry in reading.missing)
    return {
        code.strip().casefold()
        for name, _, code in pairs
        if is_named(column, [name.strip() or "*"])
    }


def missing_numbers(column: str, reading: Reading) -> list[float]:
    codes = missing_codes(column, reading)
    return [float(code) for code in codes if re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", code)]


def missing_by_channel(modality: str, channels: Sequence[str], reading: Reading) -> Array:
    """(codes, channels): the numbers that mean missing in each channel, padded with NaN."""
    if not reading.missing:
        return np.zeros(0, "f4")
    codes = []
    for name in channels:
        declared = {*missing_numbers(modality, reading), *missing_numbers(name, reading)}
        codes.append([] if tables.category_of(name) else sorted(declared))
    return np.array([*zip_longest(*codes, fillvalue=np.nan)], "f4")


def unit_of(name: str) -> str:
    """What stands in brackets at the end of a header."""
    match = BRACKETED_UNIT.search(name)
    return match[1] if match else ""


def parse_labels(text: str, multi_label: bool) -> Labels:
    """Parse a cell's labels, without padding or the '.0' that a spreadsheet gives an integer."""
    parts = re.split(r"[|;]", text) if multi_label else [text]
    cleaned = (re.sub(r"^(-?\d+)[.,]0+$", r"\1", normal(part.strip())) for part in parts)
    return tuple(sorted({label for label in cleaned if label}))


def normal(text: str) -> str:
    """One spelling for accented letters, which macOS and Windows store differently, and spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def is_ignored(name: str, patterns: Sequence[str]) -> bool:
    """Whether the user asked to leave this out, or an operating system put it there."""
    name = name.casefold()
    return name.startswith((".", "~$")) or name in _LITTER or is_named(name, patterns)


def entries(folder: Path, ignore: Sequence[str] = ()) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_ignored(path.name, ignore))


def walk(folder: Path, ignore: Sequence[str]) -> list[Path]:
    """List the files in a folder and below it, but for the ignored ones."""
    files = []
    for path in entries(folder, ignore):
        files += walk(path, ignore) if path.is_dir() else [path]
    return files
