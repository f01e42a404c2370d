"""The two ways in which a command ends badly."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The text names the place, the cause and the remedy."""


class RunError(Exception):
    """A run that started and could not finish."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` is most likely a misspelling of."""
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]
