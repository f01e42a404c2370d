"""Carrying an erasure out in the folders that a coordinator has served, and saying how it went."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsift.common import files
from fedsift.deploy.credentials import Roster, Served
from fedsift.errors import UserError
from fedsift.protocol.transport import Roll
from fedsift.report.status import erasure_lines
from server_app.catalogue import configure
from strategies.loop.state import State
from strategies.standing.archive import Archive
from strategies.standing.federation import Federation
from strategies.standing.outputs import Outputs, receipt_path

_LONGEST_WAIT = 120.0
"""For a running coordinator's receipt."""


def carry_out(credentials: Path, names: Sequence[str]) -> Iterator[str]:
    roll = Roster.read(credentials / "roster.json").roll()
    folders = [Path(each) for each in Served.of(credentials).folders]
    standing = [out for out in folders if (out / "charter").exists()]
    for out in standing:
        if not files.is_locked(out):
            with suppress(UserError):  # a study's own strategy is found only by its `serve`
                _erase_in(out, roll)
    for name, requested in {name: at for name, at in roll.erasures if name in names}.items():
        receipts = {out: found for out in standing if (found := _receipt(out, name, requested))}
        for out, receipt in receipts.items():
            yield from erasure_lines(receipt)
            yield f"The receipt, {receipt_path(out, name)}, is kept current."
        if not standing or len(receipts) < len(standing):
            yield (
                f"Site {name} is revoked. `serve --standing` erases it as soon as it sees this"
                " roster, and writes a receipt to its erasures folder."
            )
        for out in (out for out in folders if _took_part(out, name)):
            yield (
                f"Not erased: {out} is an ordinary run, whose scales and trained weights cannot be"
                f" parted from {name}. Delete it and run again, which replaces the sites' models."
            )
    yield "Backups, and copies of models that were taken elsewhere, are yours to delete."


def _erase_in(out: Path, roll: Roll) -> None:
    with files.locked(out, "is in use."):
        charter = Archive(out).charter()
        assert charter
        federation = Federation(configure(charter.config), out)
        for name, requested in federation.to_erase(roll):
            federation.erase(name, requested)
        Outputs(federation, roll).write()


def _receipt(out: Path, name: str, requested: str) -> dict[str, Any] | None:
    end, path = time.monotonic() + _LONGEST_WAIT, receipt_path(out, name)
    while not (path.exists() and (found := files.read_json(path))["requested"] == requested):
        if time.monotonic() > end or not files.is_locked(out):
            return None
        time.sleep(0.2)
    return found


def _took_part(out: Path, name: str) -> bool:
    try:
        return name in files.load(out / "checkpoint", State).members
    except (OSError, UserError):
        return (out / "checkpoint").exists()
