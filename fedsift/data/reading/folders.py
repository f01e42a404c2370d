"""Images in folders, whose levels name splits, classes and patients."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from fedsift.data.columns import Column, Media
from fedsift.data.formats.cells import Words
from fedsift.data.formats.dicom import patients
from fedsift.data.formats.grid import SUFFIXES
from fedsift.data.formats.media import kind_of
from fedsift.data.formats.names import entries, normal, walk
from fedsift.data.reading.roles import held_out, side_of
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading

Folders = tuple[str, ...]
"""The folders from a site's root down to an image."""
_GENERIC = re.compile(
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
    """Read a folder of images. Those outside any class folder have no label."""
    base = root.parent if root.is_file() else root
    files = [root] if root.is_file() else walk(root, reading.ignore)
    images, problems = [], []
    for file in files:
        if kind_of(file, reading.legacy) == "image":
            images.append(file)
        else:
            problems.append(_left_out(file))
    paths = [file.relative_to(base).parts for file in images]
    places = [path[:-1] for path in paths]
    if reading.folders or reading.legacy:
        levels = (reading.folders or "label").split("/")
    else:
        levels = _guess_levels(root, set(places))
        problems += _remarks(root, set(places), levels)

    labels = _folders_for("label", levels, places)
    if not reading.legacy:
        labels = ["" if _means_unlabelled(label) else label for label in labels]
    splits = _folders_for("split", levels, places)
    problems += _unknown_splits(root, set(splits), places)
    sides = Words.of(splits).map(side_of)
    scored = sides.take(np.flatnonzero(Words.of(labels).present))
    groups = _folders_for("group", levels, places)
    column = Column.of_items("image", [Media.of(file, reading) for file in images])
    return Samples(
        source=str(base),
        ids=["/".join(path) for path in paths],
        labels=[(label,) if label else () for label in labels],
        columns={"image": column},
        test=held_out(sides, reading, scored) if {"test", "val"} & set(scored.texts) else None,
        groups=patients([column]) or (groups if any(groups) else None),
        problems=problems,
    )


def _left_out(file: Path) -> Problem:
    cause = "it is not an image and is left out."
    if file.suffix.lower() in SUFFIXES:
        hint = "If it holds the labels, set label-column, or name it samples.csv."
        return Problem.doubting(str(file), f"{cause} {hint}")
    return Problem(str(file), cause, fatal=False)


def _folders_for(role: str, levels: list[str], places: list[Folders]) -> list[str]:
    """Each image's folder at the level that has this role. Empty where it has none."""
    if role not in levels:
        return [""] * len(places)
    depth = levels.index(role)
    return [normal(place[depth]) if depth < len(place) else "" for place in places]


def _unknown_splits(root: Path, names: set[str], places: list[Folders]) -> list[Problem]:
    unknown = [name for name in names if name and not (side_of(name) or _means_unlabelled(name))]
    if not unknown:
        return []
    name = min(unknown)
    nested = any(place.count(name) > 1 for place in places)
    remedy = "It may be a nested copy: remove it" if nested else f"Set ignore={name}"
    return [Problem(str(root), f"its folder '{name}' is neither train, val nor test. {remedy}.")]


def are_splits(names: Collection[str]) -> bool:
    """Whether folders are sides of a split. 'train' alone beside 'bus' is a class."""
    sides = {side_of(name) for name in names if not _means_unlabelled(name)}
    return bool(sides) and ("" not in sides or len(sides) > 2)


def are_patients(names: Collection[str]) -> bool:
    return len(names) > 0 and all(_PATIENT.fullmatch(name) for name in names)


def _means_unlabelled(name: str) -> bool:
    return name.casefold() in ("unlabelled", "unlabeled", "unsorted", "pred", "seg_pred")


def _may_be_class(name: str) -> bool:
    return not (side_of(name) or _GENERIC.fullmatch(name) or _PATIENT.fullmatch(name))


def _are_generic(names: Collection[str]) -> bool:
    return all(_GENERIC.fullmatch(name) for name in names)


def _names_at(places: set[Folders], depth: int) -> set[str]:
    return {place[depth] for place in places if len(place) > depth}


def _guess_levels(root: Path, places: set[Folders]) -> list[str]:
    """The role of each level of folders, from the top, for as long as any has one."""
    levels: list[str] = []
    for depth in range(max(map(len, places), default=0)):
        names = _names_at(places, depth)
        lower = _names_at(places, depth + 1)
        if are_splits(names):
            role = "*" if "split" in levels else "split"
        elif _are_generic(names) and (lower or len(names) == 1):
            role = "*"
        elif "label" in levels:
            role = "group" if "group" not in levels and _is_patient_level(places, depth) else "*"
        elif not lower or are_splits(lower) or _are_generic(lower):
            deeper = {name for place in places for name in place[depth + 2 :]}
            role = "*" if len(names) == 1 and any(map(_may_be_class, deeper)) else "label"
        else:
            role = _upper_role(root, places, depth)
        levels.append(role)
    while levels and levels[-1] == "*":
        levels.pop()
    return levels or ["*"]


def _upper_role(root: Path, places: set[Folders], depth: int) -> str:
    """Decide if the upper of two levels with telling names is a class, a patient or neither."""
    names = _names_at(places, depth)
    lower = _names_at(places, depth + 1)
    pairs = {place[depth : depth + 2] for place in places if len(place) > depth + 1}
    lower_names_recur = len(pairs) >= 1.5 * len(lower)
    if are_patients(lower):
        if not (are_patients(names) and len(names) > 3):
            return "label"
    elif are_patients(names) and lower_names_recur and not any(map(_is_visit, lower)):
        return "group"
    if len(names) == 1:
        # Without its ignored neighbours, a class of patients would look like a wrapper of classes.
        parent = next(place[:depth] for place in places if len(place) > depth)
        alone = sum(path.is_dir() for path in entries(root.joinpath(*parent))) == 1
        numbered = len(lower) > 3 and all(re.search(r"\d{3}", name) for name in lower)
        if alone and not numbered:
            return "*"
    elif not are_patients(names):
        all_have_folders = names == {upper for upper, _ in pairs}
        if not (lower_names_recur and all_have_folders):
            return "label"
    deep_place = min(place for place in places if len(place) > depth + 1)
    example = "/".join(deep_place[: depth + 2])
    before = "*/" * depth
    raise UserError(
        f"{root}: in '{example}', it is not clear which folder is the class. Set 'folders', as in"
        f" folders={before}label/group, folders={before}label/* or folders={before}*/label."
    )


def _is_visit(name: str) -> bool:
    return bool(re.search(r"series|visit|^se\d|^\d{4}", name, re.IGNORECASE))


def _is_patient_level(places: set[Folders], depth: int) -> bool:
    """Whether a level below the classes holds patients.

    Views and magnifications stand under every class. A patient stands under one or two.
    """
    names = _names_at(places, depth)
    if are_patients(names):
        return True
    folders = {place[: depth + 1] for place in places if len(place) > depth}
    all_so_deep = all(len(place) > depth for place in places if place)
    return all_so_deep and len(names) >= 4 and len(folders) < 1.5 * len(names)


def _remarks(root: Path, places: set[Folders], levels: list[str]) -> Iterator[Problem]:
    """Say how the levels were guessed, and doubt classes that may be patients or sites."""
    if levels not in (["label"], ["*"]):
        yield Problem(str(root), f"it is read as folders={'/'.join(levels)}.", fatal=False)
    if "label" not in levels:
        return
    depth = levels.index("label")
    classes = _names_at(places, depth)
    if len(classes) > 1 and are_patients(classes):
        cause = f"'{min(classes)}' is read as a class. If it is a patient, set folders=group."
        yield Problem.doubting(str(root), cause)
    has_folders = {place[depth]: len(place) > depth + 1 for place in places if len(place) > depth}
    nested = [name for name in classes if has_folders[name]]
    if 0 < len(nested) < len(classes):
        cause = (
            f"'{min(nested)}' is read as a class. If it is a site, beside one with no labels, list"
            " that one's images in a samples.csv."
        )
        yield Problem.doubting(str(root), cause)
