"""Holding a study until the site's owner has approved it.

STORE/held/ID        the terms of a study that waits
STORE/federation     the federation that has last asked, by a hash of its authority's certificate
STORE/approved/ID    the federation in which the owner agrees to the terms with this ID

An approval from before any federation has asked is empty, and goes to the first that does.
"""

import hashlib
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


def federation_of(bundle: Path | None) -> str:
    """A stock SuperNode has no bundle, and so cannot tell one federation from another."""
    if bundle is None:
        return "unknown"
    certificate = b"".join((bundle / "ca.crt").read_bytes().split())
    return hashlib.sha256(certificate).hexdigest()[:32]


def check(store: Path, terms: Terms, federation: str) -> None:
    """Raise HeldError unless the terms are approved. New ones are kept for the owner to see."""
    study = study_id(terms)
    approval = store / "approved" / study
    if approval.exists() and not approval.read_bytes():
        files.write(approval, federation)
    if approval.exists() and approval.read_bytes() == federation.encode():
        return
    files.write(store / "federation", federation)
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


def approve(store: Path, study: str, bundle: Path | None = None) -> None:
    """Agree to a study in the federation of the bundle, or else in the one that has asked."""
    if not re.fullmatch(r"[0-9a-f]{24}", study):
        raise UserError(f"'{study}' is no study's ID. `fedsift preview` ends with it.")
    federation, waiting = b"", store / "held" / study
    if bundle:
        federation = federation_of(bundle).encode()
    elif (store / "federation").exists():
        federation = (store / "federation").read_bytes()
    files.keep_private(store)
    files.write(store / "approved" / study, federation)
    waiting.unlink(missing_ok=True)
