"""Holding a study until the site's owner has approved it.

STORE/held/ID        the terms of a study that waits
STORE/approved/ID    an empty file: the owner agrees to the terms with this ID
"""

import logging
import re
import shlex
from pathlib import Path

from fedsift.common import files
from fedsift.errors import UserError
from fedsift.storage import records
from fedsift.storage.migrations import stores
from fedsift.storage.site import study_id
from fedsift.values import Terms

log = logging.getLogger("fedsift")
MOST_HELD = 20


class HeldError(Exception):
    """The owner has not approved the study."""


def check(store: Path, terms: Terms) -> None:
    """Raise HeldError unless the terms are approved. New ones are kept for the owner to see."""
    study = study_id(terms)
    if (store / "approved" / study).exists():
        return
    path = store / "held" / study
    if not path.exists():
        for old in held(store)[MOST_HELD - 1 :]:
            old.unlink()
        records.save(path, terms)
        place = shlex.quote(str(store))
        log.warning("A new study is held. To see it: fedsift preview %s --data DATA", place)
    raise HeldError


def held(store: Path) -> list[Path]:
    """The files of the studies that wait, the latest first."""
    stores.upgrade(store)
    return sorted(store.glob("held/[0-9a-f]*"), key=lambda path: -path.stat().st_mtime_ns)


def approve(store: Path, study: str) -> None:
    if not re.fullmatch(r"[0-9a-f]{24}", study):
        raise UserError(f"'{study}' is no study's ID. `fedsift preview` ends with it.")
    files.write(store / "approved" / study, b"")
    (store / "held" / study).unlink(missing_ok=True)
