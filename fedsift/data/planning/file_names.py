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
_PARTS = [re.compile(rf"^(?:[^-_ ]+[-_ ]+){{{before}}}(?P<part>[^-_ ]+)") for before in range(8)]
_ALL_BUT_A_LETTER = re.compile(r"^[^-_ ]*\d(?=[a-z]$)", re.IGNORECASE)
_BODY_PART = re.compile(
    r"(?<![a-z])((left|right|[lr])[-_ ]?)?((upper|lower)[-_ ]?)?"
    r"(hip|shin|shank|thigh|knee|ankle|foot"
    r"|leg|wrist|hand|arm|forearm|elbow|shoulder|chest|torso|trunk|waist|pelvis|sternum|lumbar|head"
    r"|pocket)([-_ ]?(left|right|[lr]))?(?![a-z])",
    re.IGNORECASE,
)


def shared_patients(
    source: str,
    files: Sequence[PurePath],
    labels: Sequence[Labels],
    reading: Reading,
    are_windows: bool = False,
) -> list[Problem]:
    """Stop where samples' files share a patient's code, or a part that stays within one class.

    A wearer's windows may well be on both sides, unless the label is the wearer's own.
    """
    if reading.file_names:
        return []
    classes = len(set(labels))
    samples = Counter(zip((file.stem for file in files), labels, strict=True))
    for finder in [_PATIENT] if are_windows else [_PATIENT, _ALL_BUT_A_LETTER, *_PARTS]:
        matches = {sample: match for sample in samples if (match := finder.search(sample[0]))}
        covered = sum(samples[sample] for sample in matches)
        keys = {(_part(match).casefold(), label) for (_, label), match in matches.items()}
        patients = len({key for key, _ in keys})
        if 2 * covered <= len(files) or not 1 < patients < 0.6 * covered:
            continue
        follows_label = classes > 1 and len(keys) < 1.1 * patients
        if finder is _PATIENT:
            is_patient = follows_label or not are_windows
        else:
            is_patient = follows_label and patients > 3 * classes
        if is_patient:
            example = max(matches.values(), key=lambda match: len(match.string))
            pattern = _pattern(example, "{group}")
            cause = (
                f"names such as '{example.string}' seem to share a patient, '{_part(example)}', who"
                f" may be on both sides of the split. Set file-names={pattern}; or, if they do not,"
                " file-names=*."
            )
            is_meant = SHARED_PATIENTS in reading.accept
            return [Problem.unless(is_meant, source, cause, SHARED_PATIENTS)]
    return []


def body_parts(source: str, files: Sequence[PurePath], reading: Reading) -> list[Problem]:
    """Stop where recordings with the same channels are named alike, but for a part of the body."""
    if reading.file_names:
        return []
    by_rest = defaultdict(list)
    for file in files:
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


def _span(match: re.Match[str]) -> tuple[int, int]:
    return match.span("part" if "part" in match.re.groupindex else 0)


def _part(match: re.Match[str]) -> str:
    return match.string[slice(*_span(match))]


def _pattern(match: re.Match[str], field: str) -> str:
    """A pattern for `file-names` in which `field` takes what has matched."""
    start, end = _span(match)
    before, after = match.string[:start], match.string[end:]
    rest = "?" * len(after) if after[:1].isalnum() else re.sub(r"[^-_ ].*", "*", after)
    return re.sub(r"[^-_ ]+", "*", before) + field + rest
