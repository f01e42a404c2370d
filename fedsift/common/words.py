"""Formatting numbers, names and tables for people."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.1f} %"


def counted(count: int, noun: str) -> str:
    """A count with its noun, whose plural must be regular: "1 site", "3 sites"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size(count: float) -> str:
    """A number of bytes, to three digits: "1.23 MB"."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def short(path: Path) -> Path:
    """The path relative to the current folder, or unchanged if it lies outside that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns for a terminal. Control characters in names are shown, not obeyed."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """The text with its control characters written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def some(names: Sequence[str], most: int = 8) -> str:
    """The first `most` names and a count of the rest: "a, b and 3 more". With no names, "none"."""
    text = printable(", ".join(names[:most]))
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text or "none"


def points(difference: float) -> str:
    """A difference between two fractions, in signed percentage points."""
    return f"{100 * difference:+.1f}".replace("-", "−")


def privacy(about: Mapping[str, Any]) -> str:
    """Describe the `privacy` entry of a run's summary or of a site's results."""
    epsilon = about["epsilon"]
    sentences = []
    if about["secure_sum"]:
        sentences.append("The coordinator saw only totals over the sites.")
    if epsilon is None:
        sentences.append("There is no noise, and so no differential privacy.")
        return " ".join(sentences)
    protected = {
        "group": "each group, such as a patient",
        "sample": "each sample",
    }.get(about["unit"], "each group at sites that have groups, and each sample at the others")
    sentences.append(
        f"Noise protects {protected}, with epsilon {epsilon:.3g} and delta {about['delta']:g}."
    )
    if about["unit"] != "group":
        sentences.append(
            "Overlapping windows are separate samples, so a recording or its wearer has less."
        )
    return " ".join(sentences)


def shared_model(strategy: str, sites: int) -> str:
    """Describe the shared model, for its model card."""
    return (
        f"This is the shared model of {sites} sites, made by {strategy}. The report's scores are"
        " of the sites' own models, not of this one. Fit it to a site with fedsift adapt."
    )


def is_named(name: str, patterns: Sequence[str]) -> bool:
    """Whether a name matches a pattern, or equals one, since a header may hold brackets."""
    name = name.casefold()
    folded = [pattern.casefold() for pattern in patterns]
    return name in folded or any(fnmatchcase(name, pattern) for pattern in folded)


def in_counting_order(names: Iterable[str]) -> list[str]:
    """Sorted so that site-2 comes before site-10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(12), name))
