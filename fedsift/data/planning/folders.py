"""What the folders and the names of a site's files tell: splits, classes and patients."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath

from fedsift.data.formats.names import entries
from fedsift.data.planning.roles import side_of
from fedsift.data.samples import Problem
from fedsift.errors import UserError
from fedsift.values import Decision, Reading, ReadingPlan, Role

Folders = tuple[str, ...]
"""The folders from a site's root down to a file."""
_GENERIC = re.compile(
    r"(all[-_ ]?)?(images?|imgs?|pictures?|photos?|scans?|dicoms?|dcm|png|jpe?g|files|frames|data"
    r"|dataset|exports?|archive|raw|audio|sounds?|wavs?|clips|recordings"
    r"|unlabell?ed|unsorted|(seg_)?pred)",
    re.IGNORECASE,
)
_PATIENT = re.compile(
    r"((pat|patient|subj|subject|sub|case|participant|person|pid|id|mrn|study|exam|lesion|slide"
    r"|p|pt|s)[-_ #]?\d+|\d+(\.\d+){3,}).*",
    re.IGNORECASE,
)
_OCCASION = re.compile(
    r".*\d{4}.*|(day|week|night|run|session|take|trial|rec|recording)\W?_?\d+", re.I
)
_ROLES: dict[str, Role] = {"split": "split", "label": "label", "group": "group", "sensor": "sensor"}


def plan_folders(
    root: Path, files: Sequence[PurePath], reading: Reading, may_guess: bool = True
) -> tuple[ReadingPlan, list[Problem]]:
    """Decide what each level of folders names. `files` are paths from `root`."""
    places = {file.parts[:-1] for file in files}
    levels, problems = reading.folders.split("/"), []
    reason = "a setting says so"
    if not reading.folders and may_guess:
        levels, reason = _guess_levels(root, places), "the folders' names"
        if "{label}" in reading.file_names:
            levels = ["*" if level == "label" else level for level in levels]
        problems = list(_remarks(root, places, levels))
    decisions = [
        _of_files(level, f"the folder at level {depth}", reason, "folders")
        for depth, level in enumerate(levels, 1)
        if level in _ROLES
    ]
    for role in re.findall(r"\{(.*?)\}", reading.file_names):
        decisions.append(
            _of_files(role, "a part of the file's name", "a setting says so", "file-names")
        )
    return ReadingPlan(folders="/".join(levels), decisions=decisions), problems


def patient_folders(files: Sequence[PurePath], reading: Reading) -> str:
    """For files that a sheet lists: `folders` with only the level of patients, if there is one."""
    levels = reading.folders.split("/")
    if "group" in levels:
        return "*/" * levels.index("group") + "group"
    if reading.file_names:
        return ""
    places = {file.parts[:-1] for file in files}
    for depth in range(max(map(len, places), default=0)):
        names = _names_at(places, depth)
        if len(names) > 1 and are_patients(names):
            return "*/" * depth + "group"
    return ""


def _of_files(role: str, name: str, reason: str, setting: str) -> Decision:
    return Decision(role=_ROLES[role], name=name, reason=reason, setting=setting, is_column=False)


def may_be_classes(files: Sequence[PurePath]) -> bool:
    """Whether files lie in folders that are not named after days, takes, patients or splits."""
    names = [{part for part in file.parts[:-1] if _may_be_class(part)} for file in files]
    return all(any(not _OCCASION.fullmatch(name) for name in own) for own in names)


def are_splits(names: Collection[str]) -> bool:
    """Whether folders are sides of a split. 'train' alone beside 'bus' is a class."""
    sides = {side_of(name) for name in names if not means_unlabelled(name)}
    return bool(sides) and ("" not in sides or len(sides) > 2)


def are_patients(names: Collection[str]) -> bool:
    return len(names) > 0 and all(_PATIENT.fullmatch(name) for name in names)


def means_unlabelled(name: str) -> bool:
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
    """Doubt classes that may be patients or sites."""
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
