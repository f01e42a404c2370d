"""A column's words in one spelling."""

import re
import unicodedata
from collections.abc import Sequence

from fedsift.data.formats.cells import MISSING, Words
from fedsift.data.formats.names import missing_codes
from fedsift.data.formats.sheet import Sheet

MOST_CATEGORIES = 50
"""Categories kept of one column. A sample of a rarer one belongs to none."""

_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "sí", "si"), "yes"),
    **dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux"), "no"),
}
BINARY = {"yes", "no", "0", "1"}
_SEXES = {"m": "male", "man": "male", "f": "female", "w": "female", "woman": "female"}


def has_answers(words: Words) -> bool:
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
