"""What a listing's columns hold, and the table that its numbers and categories make."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.formats.cells import BOUND, MISSING, NO_NUMBER, Words, is_number
from fedsift.data.formats.names import is_named, missing_codes
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.clocks import is_time
from fedsift.data.samples import Column
from fedsift.errors import UserError
from fedsift.schema import tables

MOST_CATEGORIES = 50
"""Of one column. Samples of the rarer ones belong to none."""

_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "sí", "si"), "yes"),
    **dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux"), "no"),
}
_SEXES = {"m": "male", "man": "male", "f": "female", "w": "female", "woman": "female"}
_PROSE = re.compile(r"(.*[\W_])?(text|note|comment|report|utterance|sentence|transcript)s?")
_PERSONAL = re.compile(
    r"((first|last|given|family|sur|full|middle|maiden|nick|user|patient)_?)?name"
    r"(_?(first|last|given|family|middle))?"
    r"|(.*_)?(e_?mail|(tele)?phone|address|street|mrn|ssn|nhs_?(no|number)|dob|u?uid|id)"
    r"|(patient|subject|participant|person|record|case|study|visit|encounter|accession)"
    r"(_?(id|no|nr|nbr|num|number|code|key))"
    r"|patient|subject|participant|pid|index|row|birth_?(date|day)|date_of_birth"
)
_EMAIL = re.compile(r"\S+@\S+\.\w+")
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\W\d_]{2,}")
"""Scripts without spaces count two letters as a word."""

Holds = Literal["numbers", "categories", "text", "nothing"]


def what_it_holds(sheet: Sheet, name: str) -> Holds:
    """By the settings, or else by its cells. A note says why a column is left out."""
    reading = sheet.reading
    if reading.legacy:
        plain = sheet.plain(name)
        if (plain is None or np.isnan(plain).all()) and not sheet.words(name).filled:
            return "nothing"
        return "numbers" if sheet.is_numeric(name) else "text"
    if is_named(name, reading.text):
        return "text"
    if is_named(name, reading.categories):
        return "categories"
    if sheet.plain(name) is not None:
        return "numbers"
    words = categories_in(sheet, name)
    if why := _identifying(name, sheet.bare(name), words):
        repeats = "identifier" in why and len(words.filled) < words.present.sum()
        group = f"group-column={name} if it names a patient, or else " * bool(repeats)
        sheet.note(
            f"column '{name}' {why}, and is left out. Set {group}ignore={name}; or, if it is"
            f" input, categories={name} or text={name}.",
            doubt=True,
        )
        return "nothing"
    if len(words.filled) > 1 and all(map(BOUND.match, words.filled)):  # such as <65 and >=65
        return "categories"
    if sheet.is_numeric(name) and not set(words.filled) & {"yes", "no"}:
        return "numbers"
    if sheet.is_numeric(name) and not set(words.filled) <= {"yes", "no", "0", "1"}:
        return "numbers"
    return "text" if _is_prose(name, words) else "categories"


def is_personal(name: str) -> bool:
    return bool(_PERSONAL.fullmatch(re.sub(r"[\W_]+", "_", name).strip("_")))


def _identifying(name: str, typed: Words, words: Words) -> str:
    distinct, filled = len(words.filled), int(words.present.sum())
    if not distinct:
        return ""
    if typed.mostly(is_time):
        return "holds dates or times"
    if is_personal(name) or typed.mostly(_EMAIL.fullmatch):
        return "looks like an identifier"
    if typed.mostly(is_number) or _is_prose(name, words):
        return ""
    if distinct >= 20 and words.mostly(re.compile(r"\d+ ?/ ?\d+").fullmatch):
        return "holds pairs of numbers, which need a column each"
    serial = distinct >= 20 and words.mostly(re.compile(r"[a-z]*[-_]?\d{3,}").fullmatch)
    return "looks like an identifier" * (serial or 10 <= distinct > filled / 2)


def _is_prose(name: str, words: Words) -> bool:
    """Sentences repeat far less than the names of categories do, however long those are."""
    if _PROSE.fullmatch(name):
        return bool(words.filled)
    distinct, filled = len(words.filled), int(words.present.sum())
    length = np.mean([len(_WORD.findall(text)) for text in words.filled[:1000]] or 0)
    if distinct > 2 * MOST_CATEGORIES and distinct > filled / 5:
        return bool(length >= 3)
    return bool(length >= (4 if distinct > filled / 2 and filled >= 10 else 8))


def categories_in(sheet: Sheet, name: str, known: Sequence[str] = ()) -> Words:
    """The cells in one spelling, and empty where they are missing. Beside +, - is a result."""
    signs = any(map(re.compile(r"\d?\++|±").fullmatch, [*known, *sheet.words(name).texts[:100]]))
    skip = MISSING - ({"-"} if signs or sheet.reading.stable else set()) | missing_codes(
        name, sheet.reading
    )
    sexes = _SEXES if re.fullmatch(r"(.*[\W_])?(sex|gender)", name) else {}

    def spelled(text: str) -> str:
        text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        text = re.sub(r"^(-?\d+)[.,]0+$|(?<=[^\W\d])\.$", r"\1", "" if text in skip else text)
        return "" if text in skip else sexes.get(text) or _ANSWERS.get(text, text)

    return sheet.words(name).map(spelled)


def read_table(sheet: Sheet, numbers: Sequence[str], categories: Sequence[str]) -> Column | None:
    channels = list(numbers)
    for name in categories:
        channels += _channels(sheet, name)
    return table_with(sheet, sorted(channels), categories)


def table_with(sheet: Sheet, wanted: Sequence[str], worded: Sequence[str] = ()) -> Column | None:
    """These channels, but for those of columns that are absent or empty."""
    wanted = [channel for channel in wanted if _column(sheet, channel) in sheet.names]
    if 4 * len(sheet) * len(wanted) > limits.ARRAY_BYTES:
        raise UserError(f"{sheet.path}: its table is over the limit of 4 GiB. Leave columns out.")
    values = np.empty((len(sheet), len(wanted)), "f4")
    positions: dict[str, list[int]] = {}
    for position, channel in enumerate(wanted):
        positions.setdefault(_column(sheet, channel), []).append(position)
    for name, own in positions.items():
        if (
            [wanted[at] for at in own] == [name]
            and name not in worded
            and not _answers(sheet, name)
        ):
            values[:, own[0]] = sheet.numbers(name, remedy=f"; or set categories={name}")
        else:
            values[:, own] = _indicators(sheet, name, [wanted[at] for at in own])
    empty = np.asarray(np.isnan(values).all(axis=0)) & (not sheet.reading.legacy)
    if empty.any():
        wanted, values = [c for c, e in zip(wanted, empty, strict=True) if not e], values[:, ~empty]
    return Column("table", values, wanted) if wanted else None


def _column(sheet: Sheet, channel: str) -> str:
    return channel if sheet.reading.legacy else tables.column_of(channel)


def _answers(sheet: Sheet, name: str) -> bool:
    """Whether a column that a model knows as one channel is in words such as yes and no."""
    if sheet.plain(name) is not None or not {"yes", "no"} & {
        *(found := categories_in(sheet, name).filled)
    }:
        return False
    return all(not is_number(text) or text in ("0", "1") for text in found)


def _channels(sheet: Sheet, name: str) -> list[str]:
    words = categories_in(sheet, name)
    answered = {"yes", "no"} & set(words.texts) or sheet.reading.stable
    answers = {"yes", "no", "0", "1"} if answered else set()
    counts = dict(zip(words.texts, words.counts.tolist(), strict=True))
    found = sorted(set(words.filled) - answers, key=lambda text: (-counts[text], text))
    if sheet.reading.stable:  # which are commonest would depend on every sample
        return [name, *sorted({_named(sheet, name, each) for each in found})]
    if len(found) > MOST_CATEGORIES:
        sheet.note(
            f"of {len(found)} categories in '{name}', the commonest {MOST_CATEGORIES} are used."
        )
    return [name] * bool(answers) + sorted(
        {tables.channel(name, c) for c in found[:MOST_CATEGORIES]}
    )


def _named(sheet: Sheet, name: str, category: str) -> str:
    return tables.channel(name, tables.bucket(category) if sheet.reading.stable else category)


def _indicators(sheet: Sheet, name: str, channels: list[str]) -> Array:
    words = categories_in(sheet, name, [*map(tables.category_of, channels)])
    at = {channel: i for i, channel in enumerate(channels)}
    answers = {"yes": at[name], "1": at[name], "no": -1, "0": -1} if name in at else {}
    found = [at.get(_named(sheet, name, text), answers.get(text)) for text in words.texts]
    if sheet.reading.stable:  # an answer must not fall into a bucket that another sample has filled
        found = [answers.get(text, place) for text, place in zip(words.texts, found, strict=True)]
    unknown = [
        t for t, i in zip(words.texts, found, strict=True) if i is None and t not in NO_NUMBER
    ]
    if unknown and len(unknown) == len(words.filled) and all(map(is_number, unknown)):
        known = ", ".join(map(tables.category_of, channels[:5]))
        sheet.complain(0, f"column '{name}' holds numbers, but the model knows it as {known}.")
    elif unknown and len(channels) < MOST_CATEGORIES:
        sheet.note(f"the model knows no category '{unknown[0]}' in column '{name}'.", doubt=True)
    ones = np.array([-1 if i is None else i for i in found], int)[words.codes]
    values = (ones[:, None] == np.arange(len(channels))).astype("f4")
    values[~words.present] = np.nan
    return values
