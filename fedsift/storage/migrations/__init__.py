"""Bringing files of earlier releases up to today's format.

Format 1 is commit ac15685 and format 3 is 0f3d7d2. Each has a module, whose `STEPS` take a record's
content to the next released format. A field that holds its empty default may be absent from a file.
"""

from fedsift.storage.formats import Content
from fedsift.storage.migrations import format_1, format_3

_MIGRATIONS = {1: format_1.STEPS, 3: format_3.STEPS}


def upgraded(kind: str, content: Content, number: int) -> Content:
    """Today's content of a record in format `number`. `kind` is the name of its class today."""
    for start, steps in _MIGRATIONS.items():
        if number <= start and kind in steps:
            content = steps[kind](content)
    return content
