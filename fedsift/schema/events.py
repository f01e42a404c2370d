"""Which of two labels means that the event happened."""

from collections.abc import Sequence

from fedsift.common.words import some
from fedsift.errors import UserError

_EVENTS = {
    *("1", "yes", "y", "true", "event", "positive", "pos", "case"),
    *("dead", "died", "death", "deceased", "malignant", "abnormal", "failed", "failure"),
    *("relapse", "relapsed", "recurrence", "progression", "readmitted", "disease", "sick"),
}
_NO_EVENTS = {
    *("0", "no", "n", "false", "none", "no event", "negative", "neg", "control", "censored"),
    *("alive", "living", "survived", "benign", "normal", "healthy", "stable"),
}


def position_of_event(classes: Sequence[str], named: str) -> int:
    """Of two classes, the one that is `named`; or that its words mark; or else the later."""
    words = [label.casefold() for label in classes]
    if named:
        if named.casefold() not in words:
            raise UserError(f"Setting 'event' is '{named}', and the labels are {some(classes)}.")
        return words.index(named.casefold())
    first, second = words
    if first in _NO_EVENTS:
        return 1
    is_first = second in _NO_EVENTS or (first in _EVENTS and not first.isdigit())
    return 0 if is_first else 1


def seen_events(classes: Sequence[str], named: str) -> set[str]:
    """Of one site's labels for survival, those of an event. The others are censored."""
    if named:
        seen = {label for label in classes if label.casefold() == named.casefold()}
        if seen or len(classes) < 2:
            return seen
        raise UserError(f"setting 'event' is '{named}', and the labels are {some(classes)}.")
    if not all(label.casefold() in _EVENTS | _NO_EVENTS for label in classes):
        raise UserError(
            f"its labels are {some(classes)}. For survival, write 1 where the event was seen and 0"
            " where not; or set event=LABEL, and all others count as censored."
        )
    return {label for label in classes if label.casefold() in _EVENTS}
