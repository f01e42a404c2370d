"""Doubts that files' names hold what a setting should say: a patient, or where a sensor is worn."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from fedsift.data.samples import SHARED_PATIENTS, Labels, Problem
from fedsift.values import Reading

_PATIENT = re.compile(
    r"(?<![a-z])(pat|patient|subj|subject|sub|case|participant|person|pid|user|speaker|p|pt)"
    r"[-_ ]?\d+",
    re.IGNORECASE,
)
_ALL_BUT_THE_END = re.compile(r"^.*\d.*?(?=[-_ ]+[^-_ ]+$)")
_BODY_PART = re.compile(
    r"(?<![a-z])((left|right|[lr])[-_ ]?)?((upper|lower)[-_ ]?)?"
    r"(hip|shin|shank|thigh|knee|ankle|foot"
    r"|leg|wrist|hand|arm|forearm|elbow|shoulder|chest|torso|trunk|waist|pelvis|sternum|lumbar|head"
    r"|pocket)([-_ ]?(left|right|[lr]))?(?![a-z])",
    re.IGNORECASE,
)


def shared_patients(
    source: str, files: Sequence[PurePath], labels: Sequence[Labels], reading: Reading
) -> list[Problem]:
    """Stop where samples' files share a patient's code; or, within a class, all but their ends."""
    if reading.file_names:
        return []
    for finder in (_PATIENT, _ALL_BUT_THE_END):
        pairs = zip((finder.search(file.stem) for file in files), labels, strict=True)
        matches = [(match, label) for match, label in pairs if match]
        keys = Counter(match[0].casefold() for match, _ in matches)
        if 2 * len(matches) <= len(files) or not 1 < len(keys) < 0.6 * len(matches):
            continue
        within_class = len({(match[0], label) for match, label in matches}) < 1.1 * len(keys)
        if finder is _PATIENT or (within_class and len(keys) > 3 * len(set(labels))):
            first = matches[0][0]
            cause = (
                f"names such as '{first.string}' seem to share a patient, '{first[0]}', who may be"
                f" on both sides of the split. Set file-names={_pattern(first, '{group}')}; or, if"
                " they do not, file-names=*."
            )
            is_meant = SHARED_PATIENTS in reading.accept
            return [Problem.unless(is_meant, source, cause, SHARED_PATIENTS)]
    return []


def body_parts(source: str, files: Sequence[PurePath], reading: Reading) -> list[Problem]:
    """Stop where recordings with the same channels are named alike, but for a part of the body."""
    by_rest = defaultdict(list)
    for file in () if reading.file_names else files:
        if match := _BODY_PART.search(file.stem):
            by_rest[file.parent, _BODY_PART.sub("", file.stem).casefold()].append(match)
    for first, *others in by_rest.values():
        if others:
            cause = (
                f"'{first.string}' and '{others[0].string}' have the same channels, and may be"
                f" sensors that were worn together. Set file-names={_pattern(first, '{sensor}')};"
                " or, if they are separate recordings, file-names=*."
            )
            return [Problem(source, cause, doubt=True)]
    return []


def _pattern(match: re.Match[str], field: str) -> str:
    """A pattern for `file-names` in which `field` takes what has matched."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    return "".join([re.sub(r"[^-_ ]+", "*", before), field, re.sub(r"[^-_ ]+", "*", after)])
