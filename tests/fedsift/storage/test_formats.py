"""What is stored changes only with its format's number. UPDATE_DOCS=1 records a new format."""

import json
import os
from pathlib import Path
from typing import get_args

from fedsift.common.records import Record
from fedsift.models.model import Model
from fedsift.privacy.masking import Seeds
from fedsift.storage import checkpoint, formats, site, standing

RECORDED = Path(__file__).with_name(f"format-{formats.FORMAT}.json")


def stored_fields():
    """The fields of every record that a stored one can hold."""
    modules = checkpoint, site, standing
    waiting = [Model, Seeds, *(value for module in modules for value in vars(module).values())]
    fields = {}
    while waiting:
        kind = waiting.pop()
        if isinstance(kind, type) and issubclass(kind, Record) and kind.model_fields:
            if kind.__name__ not in fields:
                fields[kind.__name__] = " ".join(kind.model_fields)
                waiting += [field.annotation for field in kind.model_fields.values()]
        else:
            waiting += get_args(kind)
    return dict(sorted(fields.items()))


def test_no_stored_record_has_changed_without_a_new_format():
    if os.environ.get("UPDATE_DOCS"):
        RECORDED.write_text(json.dumps(stored_fields(), indent=1) + "\n")
    assert stored_fields() == json.loads(RECORDED.read_text())
