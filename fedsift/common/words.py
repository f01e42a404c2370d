"""Numbers as people read them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.1f} %"


def size(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def short(path: Path) -> Path:
    """From the current folder, if it lies within that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns for a terminal. Control characters in names are shown, not obeyed."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return printable(", ".join(names[:most])) + more or "none"


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}".replace("-", "−")


def privacy(about: Mapping[str, Any]) -> str:
    """What a summary's or a site's `privacy` comes to."""
    said = ["The coordinator saw only totals over the sites."] * about["secure_sum"]
    if about["epsilon"] is None:
        return " ".join([*said, "There is no noise, and so no differential privacy."])
    units = {
        "group": "each group, such as a patient",
        "sample": "each sample",
    }.get(about["unit"], "each group at sites that have groups, and each sample at the others")
    said += [
        f"Noise protects {units}, with epsilon {about['epsilon']:.3g} and delta {about['delta']:g}."
    ]
    windows = "Overlapping windows are separate samples, so a recording or its wearer has less."
    return " ".join(said + [windows] * (about["unit"] != "group"))


def shared_model(strategy: str, sites: int) -> str:
    """For its card."""
    return (
        f"This is the shared model of {sites} sites, made by {strategy}. The report's scores are"
        " of the sites' own models, not of this one. Fit it to a site with fedsift adapt."
    )
