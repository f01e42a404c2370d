"""Holding a study until the site's owner has approved it.

STORE/held/ID        a study that waits
STORE/approved/ID    an empty file: the owner agrees to the study with this ID
"""

import hashlib
import logging
import re
import shlex
from pathlib import Path

from fedsift import protocol
from fedsift.common import files
from fedsift.errors import UserError

log = logging.getLogger("fedsift")
MOST_HELD = 20


class HeldError(Exception):
    pass


def study_of(request: protocol.Describe) -> protocol.Describe:
    """Without what differs between two runs or visits of one study."""
    asked = {key: getattr(request, key) for key in protocol.Describe.model_fields}
    return protocol.Describe.model_validate(asked | {"run": "0" * 16, "sums": False})


def id_of(request: protocol.Describe) -> str:
    return hashlib.sha256(study_of(request).but(version=0).pack()).hexdigest()[:24]


def check(store: Path, request: protocol.Describe) -> None:
    study = id_of(request)
    if (store / "approved" / study).exists():
        return
    if not (path := store / "held" / study).exists():
        for old in held(store)[MOST_HELD - 1 :]:
            old.unlink()
        files.save(path, study_of(request))
        place = shlex.quote(str(store))
        log.warning("A new study is held. To see it: fedsift preview %s --data DATA", place)
    raise HeldError


def held(store: Path) -> list[Path]:
    """The latest first."""
    return sorted(store.glob("held/[0-9a-f]*"), key=lambda path: -path.stat().st_mtime_ns)


def approve(store: Path, study: str) -> None:
    if not re.fullmatch(r"[0-9a-f]{24}", study):
        raise UserError(f"'{study}' is no study's ID. `fedsift preview` ends with it.")
    files.write(store / "approved" / study, b"")
    (store / "held" / study).unlink(missing_ok=True)
