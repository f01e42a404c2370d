"""What a listing's columns hold, and the table that its numbers and categories make."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Literal

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.common.words import is_named
from fedsift.data.columns import Column
from fedsift.data.formats.cells import BOUND, MEASURE, MISSING, NO_NUMBER, Words, is_number
from fedsift.data.formats.names import missing_codes
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.clocks import is_time
from fedsift.errors import UserError
from fedsift.schema import tables

MOST_CATEGORIES = 50
"""Categories kept of one column. A sample of a rarer one belongs to none."""

_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "sí", "si"), "yes"),
    **dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux"), "no"),
}
_BINARY = {"yes", "no", "0", "1"}
_SEXES = {"m": "male", "man": "male", "f": "female", "w": "female", "woman": "female"}
_PROSE = re.compile(r"(.*[\W_])?(text|note|comment|report|utterance|sentence|transcript)s?")
_PERSONAL = re.compile(
    r"((first|last|given|family|sur|full|middle|maiden|nick|user|patient|pat|pt|client)_?)?name"
    r"(_?(first|last|given|family|middle))?"
    r"|(.*_)?(e_?mail|(tele)?phone|address|street|mrn|ssn|nhs_?(no|number)|dob|u?uid|id)"
    r"|(patient|subject|participant|person|record|case|study|visit|encounter|accession"
    r"|pat|pt|client|chart|medical_record|hospital|account|insurance)"
    r"(_?(id|no|nr|nbr|num|number|code|key))"
    r"|patient|subject|participant|pid|index|row|birth_?(date|day)|date_of_birth"
)
_EMAIL = re.compile(r"\S+@\S+\.\w+")
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\W\d_]{2,}")
"""Scripts without spaces count two letters as a word."""

Holds = Literal["numbers", "categories", "text", "blanks", "nothing"]


def what_it_holds(sheet: Sheet, name: str) -> Holds:
    """Decide a column's kind, by the settings or else by its cells. Notes why one is left out."""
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
    if is_named(name, reading.numbers):
        return "numbers"
    if reading.stable:
        return _by_each_cell(sheet, name)
    if (plain := sheet.plain(name)) is not None:
        return _unless_identifier(sheet, name, plain)
    words = categories_in(sheet, name)
    if why := _why_not_input(name, sheet.bare(name), words):
        repeats = "identifier" in why and len(words.filled) < words.present.sum()
        group = f"group-column={name} if it names a patient, or else " if repeats else ""
        sheet.note(
            f"column '{name}' {why}, and is left out. Set {group}ignore={name}; or, if it is"
            f" input, categories={name} or text={name}.",
            doubt=True,
        )
        return "nothing"
    if len(words.filled) > 1 and all(map(BOUND.match, words.filled)):  # such as <65 and >=65
        return "categories"
    yes_or_no = _has_answers(words) and set(words.filled) <= _BINARY
    if sheet.is_numeric(name) and not yes_or_no:
        return "numbers"
    return "text" if _is_prose(name, words) else "categories"


def _unless_identifier(sheet: Sheet, name: str, values: Array) -> Holds:
    if not _is_numbering(name, values[:20_000]):
        return "numbers"
    _note_identifier(sheet, name)
    return "nothing"


def _note_identifier(sheet: Sheet, name: str) -> None:
    sheet.note(
        f"column '{name}' looks like an identifier, and is left out. Set group-column={name} if it"
        f" names a patient, or else ignore={name}; or, if it is input, numbers={name}.",
        doubt=True,
    )


def _is_numbering(name: str, values: Array) -> bool:
    """Whether these are whole numbers under an id's name, or all differ and are close, rising,
    or of seven digits or more."""
    values = values[~np.isnan(values)]
    if not len(values) or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    if is_personal(name):  # but for a small code, such as admission_type_id
        return bool(distinct >= min(10, len(values) / 2) or values.max() >= 1000)
    if distinct < max(30, len(values)):
        return False
    are_long = values.min() >= 1e6 and values.max() < 10 * values.min()
    return bool(are_long or np.ptp(values) < 3 * distinct or (np.diff(values) > 0).all())


def _by_each_cell(sheet: Sheet, name: str) -> Holds:
    """For noise, where no cell may decide how another is read, nor whether its column is named.

    So the header decides on the modality, and cells of more than one kind are refused.
    """
    if is_personal(name):
        _note_identifier(sheet, name)
        return "nothing"
    if _PROSE.fullmatch(name):
        return "text"
    if sheet.plain(name) is not None:
        return "numbers"
    words = categories_in(sheet, name)
    examples = {_kind_of(text): text for text in words.filled if text not in NO_NUMBER}
    if _has_answers(words) and all(text in _BINARY for text in words.filled if is_number(text)):
        examples.pop("numbers", None)
    is_ranges = len(words.filled) > 1 and all(map(BOUND.match, words.filled))
    if len(examples) > 1 or is_ranges or _is_prose(name, words):
        cells = " and ".join(f"'{text[:40]}'" for text in [*examples.values()][:2])
        sheet.complain(
            0,
            f"under epsilon nothing is guessed of column '{name}', which holds {cells}. Correct"
            f" it, or set categories={name}, text={name} or ignore={name}.",
        )
        return "blanks"
    if "blanks" in examples:
        sheet.note(f"column '{name}' holds dates or addresses, and is left empty.", doubt=True)
    return next(iter(examples), "categories")


def _kind_of(text: str) -> Holds:
    if is_time(text) or _EMAIL.fullmatch(text):
        return "blanks"
    return "numbers" if is_number(text) or MEASURE.fullmatch(text) else "categories"


def is_personal(name: str) -> bool:
    """Whether a header names an identifier or a personal detail."""
    return bool(_PERSONAL.fullmatch(re.sub(r"[\W_]+", "_", name).strip("_")))


def _why_not_input(name: str, typed: Words, words: Words) -> str:
    """Why a column is left out, if it is. `typed` are its cells, and `words` its categories."""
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
    mostly_distinct = distinct >= 10 and distinct > filled / 2
    return "looks like an identifier" if serial or mostly_distinct else ""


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


def _has_answers(words: Words) -> bool:
    return "yes" in words.texts or "no" in words.texts


def categories_in(sheet: Sheet, name: str, known: Sequence[str] = ()) -> Words:
    """The cells in one spelling, and empty where they are missing. Beside +, - is a result."""
    words = sheet.words(name)
    has_plus = any(re.fullmatch(r"\d?\++|±", text) for text in [*known, *words.texts[:100]])
    usual = MISSING - {"-"} if has_plus or sheet.reading.stable else MISSING
    missing = usual | missing_codes(name, sheet.reading)
    synonyms = _ANSWERS | _SEXES if re.fullmatch(r"(.*[\W_])?(sex|gender)", name) else _ANSWERS

    def standard(text: str) -> str:
        text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        if text in missing:
            return ""
        text = re.sub(r"^(-?\d+)[.,]0+$|(?<=[^\W\d])\.$", r"\1", text)  # 2.0 is 2, and pos. is pos
        return "" if text in missing else synonyms.get(text, text)

    return words.map(standard)


def read_table(sheet: Sheet, holding: Mapping[str, list[str]]) -> Column | None:
    """Make a table with a channel for each column of numbers, and one for each category.

    `holding` has the columns by what they hold. Under `stable`, an empty one is named too.
    """
    channels = list(holding["numbers"])
    for name in holding["categories"]:
        channels += _category_channels(sheet, name)
    table = table_with(sheet, sorted(channels), holding["categories"])
    named = sorted([*channels, *holding["blanks"]])
    if not (sheet.reading.stable and named) or (table and table.channels == named):
        return table
    values = np.full((len(sheet), len(named)), np.nan, "f4")
    if table:
        values[:, np.searchsorted(named, table.channels)] = table.values
    return Column("table", values, named)


def table_with(
    sheet: Sheet, channels: Sequence[str], categorical: Sequence[str] = ()
) -> Column | None:
    """Make a table with these channels, but for those of columns that are absent or empty."""
    channels = [channel for channel in channels if _column_of(sheet, channel) in sheet.names]
    if 4 * len(sheet) * len(channels) > limits.ARRAY_BYTES:
        raise UserError(f"{sheet.path}: its table is over the limit of 4 GiB. Leave columns out.")
    values = np.empty((len(sheet), len(channels)), "f4")
    by_column = defaultdict(list)
    for position, channel in enumerate(channels):
        by_column[_column_of(sheet, channel)].append(position)
    for name, positions in by_column.items():
        column_channels = [channels[position] for position in positions]
        if column_channels == [name] and name not in categorical and not _is_yes_no(sheet, name):
            values[:, positions[0]] = sheet.numbers(name, remedy=f"; or set categories={name}")
        else:
            values[:, positions] = _one_hot(sheet, name, column_channels)
    filled = np.asarray(~np.isnan(values).all(axis=0))
    if not filled.all() and not sheet.reading.legacy:
        channels = list(compress(channels, filled))
        values = values[:, filled]
    return Column("table", values, channels) if channels else None


def _column_of(sheet: Sheet, channel: str) -> str:
    return channel if sheet.reading.legacy else tables.column_of(channel)


def _is_yes_no(sheet: Sheet, name: str) -> bool:
    """Whether a column that a model knows as one channel is in words such as yes and no."""
    if sheet.plain(name) is not None:
        return False
    words = categories_in(sheet, name)
    if not _has_answers(words):
        return False
    return all(not is_number(text) or text in ("0", "1") for text in words.filled)


def _category_channels(sheet: Sheet, name: str) -> list[str]:
    """Name a channel for each category. Yes and no share one, which bears the column's name."""
    words = categories_in(sheet, name)
    stable = sheet.reading.stable
    categories = set(words.filled)
    channels = []
    if stable or _has_answers(words):
        categories -= _BINARY
        channels.append(name)
    # Under `stable` all are kept, since which are commonest would depend on every sample.
    if len(categories) > MOST_CATEGORIES and not stable:
        total = len(categories)
        sheet.note(f"of {total} categories in '{name}', the commonest {MOST_CATEGORIES} are used.")
        counts = dict(zip(words.texts, words.counts.tolist(), strict=True))
        by_count = sorted(categories, key=lambda text: (-counts[text], text))
        categories = set(by_count[:MOST_CATEGORIES])
    return channels + sorted({_channel_of(sheet, name, category) for category in categories})


def _channel_of(sheet: Sheet, name: str, category: str) -> str:
    return tables.channel(name, tables.bucket(category) if sheet.reading.stable else category)


def _one_hot(sheet: Sheet, name: str, channels: list[str]) -> Array:
    """Encode a column as (n, channels) of 0 and 1, with NaN where a cell is missing."""
    words = categories_in(sheet, name, [tables.category_of(channel) for channel in channels])
    position_of = {channel: position for position, channel in enumerate(channels)}
    answers = {}
    if name in position_of:
        answers = {"yes": position_of[name], "1": position_of[name], "no": -1, "0": -1}
    positions = []  # of each text's 1; or -1 if it has none
    unknown = []
    for text in words.texts:
        channel = _channel_of(sheet, name, text)
        # Under `stable`, an answer must not fall into a bucket that another sample has filled.
        if text in answers and (sheet.reading.stable or channel not in position_of):
            positions.append(answers[text])
        else:
            positions.append(position_of.get(channel, -1))
            if channel not in position_of and text not in NO_NUMBER:
                unknown.append(text)
    if unknown and len(unknown) == len(words.filled) and all(map(is_number, unknown)):
        known = ", ".join(map(tables.category_of, channels[:5]))
        sheet.complain(0, f"column '{name}' holds numbers, but the model knows it as {known}.")
    elif unknown and len(channels) < MOST_CATEGORIES:
        sheet.note(f"the model knows no category '{unknown[0]}' in column '{name}'.", doubt=True)
    ones = np.array(positions, int)[words.codes]
    values = (ones[:, None] == np.arange(len(channels))).astype("f4")
    values[~words.present] = np.nan
    return values
