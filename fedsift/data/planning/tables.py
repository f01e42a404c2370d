"""What each column of a table holds: files, text, numbers, categories, or nothing of use."""

import re
from collections import Counter
from pathlib import PurePosixPath

import numpy as np

from fedsift.common.words import is_named
from fedsift.data.formats.categories import BINARY, MOST_CATEGORIES, categories_in, has_answers
from fedsift.data.formats.cells import BOUND, MEASURE, MISSING, NO_NUMBER, Words, is_number
from fedsift.data.formats.links import Links
from fedsift.data.formats.media import KINDS, kind_of
from fedsift.data.formats.sheet import Sheet
from fedsift.data.formats.times import is_time
from fedsift.data.planning import identifiers
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.identifiers import EMAIL, is_personal
from fedsift.data.planning.roles import ignored, plan_roles, side_of
from fedsift.data.samples import SHARED_PATIENTS, Problem
from fedsift.errors import UserError
from fedsift.values import Decision, Kind, ReadingPlan, Role

ID_COLUMNS = ("id", "sample")
_IDENTIFIER = "looks like an identifier"
_PROSE = re.compile(r"(.*[\W_])?(text|note|comment|report|utterance|sentence|transcript)s?")
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\W\d_]{2,}")
"""Scripts without spaces count two letters as a word."""
_DATE_HEADER = re.compile(r"(?<![a-z])(date|datum|datetime|timestamp|fecha)(?![a-z])|[a-z]{3}date$")
_DAYS_TO_1930 = 11_000
"""A spreadsheet keeps a date as the days since 1900."""
_UNREADABLE = (".nii", ".gz", ".svs", ".mp4", ".m4a", ".heic", ".pdf", ".txt", ".npz", ".mat")
_FILE_HEADER = re.compile(r"(.*[\W_])?(image|img|file|filename|path|scan|audio|photo)s?([\W_].*)?")
_PATH = re.compile(r"([a-z]:)?[^\s:@]*[a-z][^\s:@]*[/\\][^:@]*\w|[^\s@]+\.[a-z][a-z0-9]{1,4}", re.I)


def plan_table(sheet: Sheet, links: Links, expected: Expected | None) -> ReadingPlan:
    """Decide on each column. For a model, those that it does not know are unused."""
    roles = plan_roles(sheet.names, sheet.reading)
    names = sorted(set(sheet.names) - {decision.name for decision in roles})
    ids = [name for name in ID_COLUMNS if name in names]
    rest = [name for name in names if name not in ids]
    if expected:
        inputs = [_as_expected(name, expected) for name in rest]
    else:
        _require_header(sheet, roles)
        inputs = [_guess(sheet, links, name) for name in rest]

    has_files = any(decision.role in KINDS.values() for decision in inputs)
    for name in ids:
        inputs.append(Decision(role="id", name=name, reason="its name", setting="ignore"))
        if not has_files and (kind := file_kind(sheet, links, name)):
            modality = expected.only(kind) if expected else kind
            has_files = bool(modality)
            if has_files:
                inputs.append(_decision(name, kind, "it names files", "").but(modality=modality))
    plan = ReadingPlan(sample="row", decisions=[*roles, *inputs, *ignored(sheet.ignored)])
    if not expected:
        plan = _with_split_column(sheet, _with_class_columns(sheet, plan))
        sheet.problems += _shared_patients(sheet, plan)
    return plan


def _as_expected(name: str, expected: Expected) -> Decision:
    decision = expected.decision(name)
    if decision and decision.role == "channel":  # a signal of one channel bears its name
        is_modality = name == decision.modality
        decision = decision.but(role="signal") if is_modality else None
    return decision or Decision(role="unused", name=name)


def _require_header(sheet: Sheet, roles: list[Decision]) -> None:
    """Refuse a first row that has numbers above all columns of numbers, unless they count up."""
    if roles:
        return
    titles = [name.partition(" #")[0] for name in sheet.names if sheet.plain(name) is not None]
    if titles and all(map(is_number, titles)):
        steps = np.diff([float(title) for title in titles if title.isdigit()])
        counts_up = len(titles) >= 8 or len(set(steps)) == 1
        if not (counts_up and len(steps) == len(titles) - 1 and (steps > 0).all()):
            raise UserError(
                f"{sheet.path}: its first row looks like data, and not like names. Give it a"
                " header, with 'label' above the labels."
            )


def _guess(sheet: Sheet, links: Links, name: str) -> Decision:
    """Decide a column's role, by the settings or else by its cells."""
    reading = sheet.reading
    declared: dict[Role, list[str]] = {
        "text": reading.text,
        "categories": reading.categories,
        "numbers": reading.numbers,
    }
    for role, patterns in declared.items():
        if is_named(name, patterns):
            return _decision(name, role, "a setting names it", role)
    if kind := file_kind(sheet, links, name):
        return _decision(name, kind, "it names files", "ignore")
    if reading.stable:
        return _by_each_cell(sheet, name)
    if (plain := sheet.plain(name)) is None:
        return _by_words(sheet, name)
    if np.isnan(plain).all():
        if sheet.path.suffix.lower() == ".xlsx":
            remedy = "If it has formulas, open the workbook and save it, to store their values."
            sheet.note(f"column '{name}' is empty. {remedy}", doubt=True)
        return _decision(name, "unused", "it is empty", "")
    if _DATE_HEADER.search(name) and np.nanmin(plain) > _DAYS_TO_1930:
        return _left_out(sheet, name, "holds dates or times", f"numbers={name}")
    if identifiers.is_numbering(name, plain[:20_000]):
        return _left_out(sheet, name, _IDENTIFIER, f"numbers={name}")
    if sheet.has_leading_zeros(name):
        spellings = set(sheet.words(name).filled)
        if any(text[0] == "0" and text.lstrip("0") in spellings for text in spellings):
            return _decision(name, "categories", "leading zeros tell its codes apart", "numbers")
        remedy = f"Set categories={name} if they are codes, or else numbers={name}."
        sheet.note(f"column '{name}' has leading zeros, and is read as numbers. {remedy}", True)
    return _decision(name, "numbers", "it holds numbers", "ignore, categories")


def _decision(name: str, role: Role, reason: str, setting: str) -> Decision:
    modality = "table" if role in ("numbers", "categories", "blanks") else name
    return Decision(role=role, name=name, reason=reason, setting=setting, modality=modality)


def _left_out(sheet: Sheet, name: str, why: str, as_input: str) -> Decision:
    group = f"group-column={name} if it names a patient, or else " if why == _IDENTIFIER else ""
    sheet.note(
        f"column '{name}' {why}, and is left out. Set {group}ignore={name}; or, if it is input,"
        f" {as_input}.",
        doubt=True,
    )
    return _decision(name, "unused", f"it {why}", as_input)


def _by_words(sheet: Sheet, name: str) -> Decision:
    words = categories_in(sheet, name)
    if why := _why_not_input(name, sheet.bare(name), words):
        return _left_out(sheet, name, why, f"categories={name} or text={name}")
    if _are_ranges(words):
        return _decision(name, "categories", "it holds ranges", "ignore, numbers")
    yes_or_no = has_answers(words) and set(words.filled) <= BINARY
    if sheet.is_numeric(name) and not yes_or_no:
        return _decision(name, "numbers", "it holds numbers", "ignore, categories")
    if _is_prose(name, words):
        return _decision(name, "text", "it holds sentences", "ignore, categories")
    return _decision(name, "categories", "its words repeat", "ignore, text")


def _are_ranges(words: Words) -> bool:
    """Such as <65 and >=65."""
    return len(words.filled) > 1 and all(map(BOUND.match, words.filled))


def _by_each_cell(sheet: Sheet, name: str) -> Decision:
    """For noise, where no cell may decide how another is read, nor whether its column is named.

    So the header decides on the modality, and cells of more than one kind are refused.
    """
    if is_personal(name):
        return _left_out(sheet, name, _IDENTIFIER, f"numbers={name}")
    if _PROSE.fullmatch(name):
        return _decision(name, "text", "its name", "ignore, categories")
    if sheet.plain(name) is not None:
        return _decision(name, "numbers", "it holds numbers", "ignore, categories")
    words = categories_in(sheet, name)
    examples = {_kind_of(text): text for text in words.filled if text not in NO_NUMBER}
    if has_answers(words) and all(text in BINARY for text in words.filled if is_number(text)):
        examples.pop("numbers", None)
    role: Role = next(iter(examples), "categories")
    if len(examples) > 1 or _are_ranges(words) or _is_prose(name, words):
        cells = " and ".join(f"'{text[:40]}'" for text in [*examples.values()][:2])
        sheet.complain(
            0,
            f"under epsilon nothing is guessed of column '{name}', which holds {cells}. Correct"
            f" it, or set categories={name}, text={name} or ignore={name}.",
        )
        role = "blanks"
    elif role == "blanks":
        sheet.note(f"column '{name}' holds dates or addresses, and is left empty.", doubt=True)
    return _decision(name, role, "each of its cells says so", "ignore, categories, text")


def _kind_of(text: str) -> Role:
    if is_time(text) or EMAIL.fullmatch(text):
        return "blanks"
    return "numbers" if is_number(text) or MEASURE.fullmatch(text) else "categories"


def _why_not_input(name: str, typed: Words, words: Words) -> str:
    """Why a column is left out, if it is. `typed` are its cells, and `words` its categories."""
    distinct = len(words.filled)
    if not distinct:
        return ""
    if typed.mostly(is_time):
        return "holds dates or times"
    if is_personal(name) or typed.mostly(EMAIL.fullmatch):
        return _IDENTIFIER
    if typed.mostly(is_number) or _is_prose(name, words):
        return ""
    if distinct >= 20 and words.mostly(re.compile(r"\d+ ?/ ?\d+").fullmatch):
        return "holds pairs of numbers, which need a column each"
    return _IDENTIFIER if identifiers.are_codes(words) else ""


def _is_prose(name: str, words: Words) -> bool:
    """Whether a column is free text. The less its cells repeat, the fewer words they need."""
    if _PROSE.fullmatch(name):
        return bool(words.filled)
    distinct, filled = len(words.filled), int(words.present.sum())
    word_counts = [len(_WORD.findall(text)) for text in words.filled[:1000]]
    length = np.mean(word_counts) if word_counts else 0
    if distinct > 2 * MOST_CATEGORIES and distinct > filled / 5:
        return bool(length >= 3)
    if distinct > filled / 2 and filled >= 10:
        return bool(length >= 4)
    return bool(length >= 8)


def file_kind(sheet: Sheet, links: Links, name: str) -> Kind | None:
    """The kind of file that most of a column's cells name, if they name files."""
    plain = sheet.plain(name)
    if plain is not None and not (_FILE_HEADER.fullmatch(name) or name in ID_COLUMNS):
        return None
    words = sheet.words(name)
    cells = [cell for cell in words.filled[:200] if cell.casefold() not in MISSING]
    suffixes = [PurePosixPath(cell).suffix.lower() for cell in cells]
    kinds = Counter(KINDS[suffix] for suffix in suffixes if suffix in KINDS)
    varied = 2 * len(words.filled) > words.present.sum()
    may_be_names = varied or _FILE_HEADER.fullmatch(name)
    if 2 * kinds.total() < len(cells) and may_be_names:
        files = [path for cell in cells for path in links.candidates(cell, name)[:1]]
        kinds = Counter(kind for kind in map(kind_of, files) if kind)
        if kinds.total() >= max(5, len(cells) / 10):  # the others' files are missing
            return kinds.most_common(1)[0][0]
    if cells and 2 * kinds.total() >= len(cells):
        return kinds.most_common(1)[0][0]
    if 2 * sum(suffix in _UNREADABLE for suffix in suffixes) > len(cells):
        raise UserError(
            f"{sheet.path}: column '{name}' names {suffixes[0]} files, which cannot be read."
            f" Convert them to one of {' '.join(KINDS)}, or set ignore={name}."
        )
    paths = [cell for cell in cells if _looks_like_path(cell)]
    if varied and len(cells) >= 5 and 2 * len(paths) > len(cells):
        raise UserError(
            f"{sheet.path}: column '{name}' seems to name files, but '{paths[0]}' is none that"
            f" can be read. Give paths from the folder of this file, or set ignore={name}."
        )
    return None


def _looks_like_path(cell: str) -> bool:
    return len(cell) < 300 and cell.count(" ") < 4 and bool(_PATH.fullmatch(cell))


def _with_class_columns(sheet: Sheet, plan: ReadingPlan) -> ReadingPlan:
    """In a list of files with no label, and with only columns of 0 and 1, those are the classes."""
    flags = plan.columns("numbers")
    is_bare = not plan.having("label", "class", "categories", "text")
    if not (is_bare and plan.having("image", "audio", "signal") and len(flags) > 1):
        return plan
    columns = [sheet.plain(name) for name in flags]
    if not all(values is not None and np.isin(values, (0, 1)).all() for values in columns):
        return plan
    reason = "they hold 0 and 1, beside files with no other label"
    classes = [
        Decision(role="class", name=name, reason=reason, setting="class-columns") for name in flags
    ]
    return plan.but(
        decisions=[*classes, *(each for each in plan.decisions if each.role != "numbers")]
    )


def _with_split_column(sheet: Sheet, plan: ReadingPlan) -> ReadingPlan:
    """A column that holds only train, val and test is the split, under any name."""
    if plan.column("split") or sheet.reading.stable:
        return plan
    for decision in plan.having("categories"):
        sides = set(map(side_of, sheet.words(decision.name).texts[:20]))
        is_declared = is_named(decision.name, sheet.reading.categories)
        if len(sides) > 1 and "" not in sides and not is_declared:
            reason = "it holds train and test"
            split = Decision(role="split", name=decision.name, reason=reason, setting="categories")
            return plan.but(
                decisions=[split if each is decision else each for each in plan.decisions]
            )
    return plan


def _shared_patients(sheet: Sheet, plan: ReadingPlan) -> list[Problem]:
    """Stop where a patient seems to have several rows, and no group holds them together."""
    if group := plan.column("group"):
        return _unlikely_group(sheet, group)
    left_out = [each.name for each in plan.having("unused") if _IDENTIFIER in each.reason]
    for name in [*plan.columns("id"), *left_out]:
        if identifiers.repeats(categories_in(sheet, name)):
            return [identifiers.ungrouped(sheet, name, "repeats")]
    if name := identifiers.patient_by_likeness(sheet, plan.columns("numbers", "categories")):
        return [identifiers.ungrouped(sheet, name, "marks rows that are much alike")]
    return []


def _unlikely_group(sheet: Sheet, name: str) -> list[Problem]:
    words = sheet.words(name)
    if words.present[0] and words.present.mean() < 0.6 and not identifiers.repeats(words):
        cause = (
            f"column '{name}' is often empty, and each such row counts as a patient of its"
            " own. If an empty cell means the one above, fill it in."
        )
        is_meant = SHARED_PATIENTS in sheet.reading.accept
        return [Problem.unless(is_meant, str(sheet.path), cause, SHARED_PATIENTS)]
    are_arms = 1 < len(words.filled) < 5 and len(sheet) >= 20 * len(words.filled)
    if are_arms and not sheet.reading.group_column:
        cause = (
            f"column 'group' has only {len(words.filled)} values. If they are patients, set"
            " group-column=group. If they are input, such as a trial's arms, set categories=group."
        )
        return [Problem(str(sheet.path), cause, doubt=True)]
    return []
