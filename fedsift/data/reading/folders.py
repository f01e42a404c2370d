"""Images in folders, whose levels name splits, classes and patients."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from fedsift.data.formats.cells import Words
from fedsift.data.formats.dicom import patients
from fedsift.data.formats.grid import SUFFIXES
from fedsift.data.formats.media import kind_of
from fedsift.data.formats.names import entries, normal, walk
from fedsift.data.reading.roles import held_out, side_of
from fedsift.data.samples import Column, Media, Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading

Folders = tuple[str, ...]
_PLAIN = re.compile(
    r"(all[-_ ]?)?(images?|imgs?|pictures?|photos?|scans?|dicoms?|dcm|png|jpe?g|files|frames|data"
    r"|dataset|exports?|archive|raw|unlabell?ed|unsorted|(seg_)?pred)",
    re.IGNORECASE,
)
_PATIENT = re.compile(
    r"((pat|patient|subj|subject|sub|case|participant|person|pid|id|mrn|study|exam|lesion|slide"
    r"|p|pt|s)[-_ #]?\d+|\d+(\.\d+){3,}).*",
    re.IGNORECASE,
)


def read_class_folders(root: Path, reading: Reading) -> Samples:
    """Images outside any class folder have no label."""
    base, files = (root.parent, [root]) if root.is_file() else (root, walk(root, reading.ignore))
    usable = {f for f in files if kind_of(f, reading.legacy) == "image"}
    images = [file for file in files if file in usable]
    cause = "it is not an image and is left out."
    hint = " If it holds the labels, set label-column, or name it samples.csv."
    others = {file: file.suffix.lower() in SUFFIXES for file in files if file not in usable}
    problems = [Problem(str(f), cause + hint * sheet, False, sheet) for f, sheet in others.items()]
    parts = [file.relative_to(base).parts for file in images]
    places = [part[:-1] for part in parts]
    if reading.folders or reading.legacy:
        levels = (reading.folders or "label").split("/")
    else:
        levels = _levels(root, set(places))
        problems += _remarks(root, set(places), levels)

    def named(role: str) -> list[str]:
        at = levels.index(role) if role in levels else 1000
        return [normal(place[at]) if at < len(place) else "" for place in places]

    column = Column.of_items("image", [Media.of(file, reading) for file in images])
    labels = ["" if _is_bin(n) and not reading.legacy else n for n in named("label")]
    sides = Words.of(named("split")).map(side_of)
    if wrong := {
        name for name in named("split") if name and not side_of(name) and not _is_bin(name)
    }:
        copy = any(place.count(min(wrong)) > 1 for place in places)
        remedy = "It may be a nested copy: remove it" if copy else f"Set ignore={min(wrong)}"
        cause = f"its folder '{min(wrong)}' is neither train, val nor test. {remedy}."
        problems.append(Problem(str(root), cause))
    scored = sides.take(Words.of(labels).present.nonzero()[0])
    groups = named("group")
    return Samples(
        source=str(base),
        ids=["/".join(part) for part in parts],
        labels=[(label,) if label else () for label in labels],
        columns={"image": column},
        test=held_out(sides, reading, scored) if {"test", "val"} & set(scored.texts) else None,
        groups=patients([column]) or (groups if any(groups) else None),
        problems=problems,
    )


def are_splits(names: Collection[str]) -> bool:
    """'train' may also be a class, beside 'bus'."""
    sides = {side_of(name) for name in names if not _is_bin(name)}
    return bool(sides) and ("" not in sides or len(sides) > 2)


def are_patients(names: Collection[str]) -> bool:
    return len(names) > 0 and all(_PATIENT.fullmatch(name) for name in names)


def _is_bin(name: str) -> bool:
    return name.casefold() in ("unlabelled", "unlabeled", "unsorted", "pred", "seg_pred")


def _may_be_class(name: str) -> bool:
    return not (side_of(name) or _PLAIN.fullmatch(name) or _PATIENT.fullmatch(name))


def _levels(root: Path, places: set[Folders]) -> list[str]:
    """The role of each level of folders, from the top, for as long as any has one."""
    levels: list[str] = []
    while names := {place[len(levels)] for place in places if len(place) > len(levels)}:
        at = len(levels)
        below = defaultdict(set)
        for place in (place for place in places if len(place) > at + 1):
            below[place[at]].add(place[at + 1])
        lower = set().union(*below.values())
        if are_splits(names):
            role = "*" if "split" in levels else "split"
        elif all(_PLAIN.fullmatch(name) for name in names) and (lower or len(names) == 1):
            role = "*"
        elif "label" in levels:
            role = "group" if "group" not in levels and _tell_patients(places, at) else "*"
        elif not lower or are_splits(lower) or all(_PLAIN.fullmatch(name) for name in lower):
            deeper = {name for place in places for name in place[at + 2 :]}
            role = "*" if len(names) == 1 and any(map(_may_be_class, deeper)) else "label"
        else:
            role = _upper_role(root, places, at, below)
        levels.append(role)
    while levels and levels[-1] == "*":
        levels.pop()
    return levels or ["*"]


def _upper_role(root: Path, places: set[Folders], at: int, below: dict[str, set[str]]) -> str:
    """Of two levels with names of their own, the upper may be a class, a patient or a wrapper."""
    names, lower = {place[at] for place in places if len(place) > at}, set().union(*below.values())
    shared = sum(map(len, below.values())) >= 1.5 * len(lower)
    if are_patients(lower) and not (are_patients(names) and len(names) > 3):
        return "label"
    if (
        are_patients(names)
        and shared
        and not are_patients(lower)
        and not any(map(_is_visit, lower))
    ):
        return "group"
    if len(names) == 1:
        # Without its ignored neighbours, a class of patients would look like a wrapper of classes.
        folder = root.joinpath(*next(place[:at] for place in places if len(place) > at))
        alone = sum(path.is_dir() for path in entries(folder)) == 1
        if alone and not (len(lower) > 3 and all(re.search(r"\d{3}", name) for name in lower)):
            return "*"
    elif not are_patients(names) and (not shared or len(below) < len(names)):
        return "label"
    example = "/".join(min(place for place in places if len(place) > at + 1)[: at + 2])
    before = "*/" * at
    raise UserError(
        f"{root}: in '{example}', it is not clear which folder is the class. Set 'folders', as in"
        f" folders={before}label/group, folders={before}label/* or folders={before}*/label."
    )


def _is_visit(name: str) -> bool:
    return bool(re.search(r"series|visit|^se\d|^\d{4}", name, re.IGNORECASE))


def _tell_patients(places: set[Folders], at: int) -> bool:
    """Views and magnifications stand under every class. A patient stands under one or two."""
    pairs = {place[: at + 1] for place in places if len(place) > at}
    names = {pair[-1] for pair in pairs}
    if are_patients(names):
        return True
    whole = all(len(place) > at for place in places if place)
    return whole and len(names) >= 4 and len(pairs) < 1.5 * len(names)


def _remarks(root: Path, places: set[Folders], levels: Sequence[str]) -> list[Problem]:
    found = []
    if list(levels) not in (["label"], ["*"]):
        found.append(Problem(str(root), f"it is read as folders={'/'.join(levels)}.", fatal=False))
    at = levels.index("label") if "label" in levels else 1000
    classes = {place[at] for place in places if len(place) > at}
    if len(classes) > 1 and are_patients(classes):
        cause = f"'{min(classes)}' is read as a class. If it is a patient, set folders=group."
        found.append(Problem.doubting(str(root), cause))
    depths = {place[at]: len(place) - at for place in places if len(place) > at}
    if 1 in depths.values() and (
        deep := sorted(name for name, depth in depths.items() if depth > 1)
    ):
        cause = (
            f"'{deep[0]}' is read as a class. If it is a site, beside one with no labels, list"
            " that one's images in a samples.csv."
        )
        found.append(Problem.doubting(str(root), cause))
    return found
