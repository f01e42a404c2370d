"""Carrying an erasure out in the folders that a coordinator has served, and saying how it went."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedsift.common import files
from fedsift.deploy.credentials import Roster, Served
from fedsift.errors import RunError, UserError
from fedsift.protocol.transport import Roll
from fedsift.report.status import erasure_lines
from fedsift.storage import records
from fedsift.storage.checkpoint import Checkpoint
from fedsift.storage.standing import Archive
from server_app.catalogue import configure
from strategies.federation.erasures import receipt_path
from strategies.federation.members import StandingFederation
from strategies.federation.standing_outcome import Publisher

_LONGEST_WAIT = 120.0
"""For a running coordinator's receipt."""


def carry_out(credentials: Path, names: Sequence[str]) -> Iterator[str]:
    """Erase these sites wherever no coordinator is running, and yield lines for the user.

    Raises RunError at the end if a standing federation that it knows of still has one of them.
    """
    roll = Roster.read(credentials / "roster.json").roll()
    folders = [Path(folder) for folder in Served.of(credentials).folders]
    standing = [out for out in folders if (out / "charter").exists() or (out / "members").exists()]
    failures = {}
    for out in standing:
        if not files.is_locked(out):
            try:
                _erase_in(out, roll)
            except (UserError, OSError) as error:
                failures[out] = str(error)

    for name, requested in dict(roll.erasures).items():
        if name not in names:
            continue
        if not standing:
            yield (
                f"Site {name} is revoked. `serve --standing` erases it as soon as it sees this"
                " roster, and writes a receipt to its erasures folder."
            )
        for out in standing:
            if receipt := _await_receipt(out, name, requested):
                yield from erasure_lines(receipt)
                yield f"The receipt, {receipt_path(out, name)}, is kept current."
            else:
                failures.setdefault(out, "Its coordinator has written no receipt.")
        for out in folders:
            if _took_part(out, name):
                yield (
                    f"Not erased: {out} is an ordinary run, whose scales and trained weights cannot"
                    f" be parted from {name}. Delete it and run again, which replaces the sites'"
                    " models."
                )
    yield "Backups, and copies of models that were taken elsewhere, are yours to delete."
    if failures:
        causes = "".join(f"\n  {out}: {cause}" for out, cause in failures.items())
        raise RunError(
            f"The site is revoked, but not yet erased.{causes}\nOnce `serve --standing` runs there,"
            " it carries the erasure out."
        )


def _erase_in(out: Path, roll: Roll) -> None:
    with files.locked(out, "is in use."):
        state = Archive(out).state()
        if state is None:
            raise UserError("Its charter is missing.")
        federation = StandingFederation(configure(state.config), out)
        roll = roll.remembering(federation.erased)
        for name, requested in federation.to_erase(roll):
            federation.erase(name, requested, roll)
        Publisher(federation, roll).write()


def _await_receipt(out: Path, name: str, requested: str) -> dict[str, Any] | None:
    path = receipt_path(out, name)
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        receipt = files.read_json(path) if path.exists() else {}
        if receipt.get("requested") == requested:
            return receipt
        if time.monotonic() > deadline or not files.is_locked(out):
            return None
        time.sleep(0.2)


def _took_part(out: Path, name: str) -> bool:
    """Whether the site is in an ordinary run. If the checkpoint cannot be read, it may be."""
    try:
        return name in records.load(out / "checkpoint", Checkpoint).members
    except (OSError, UserError):
        return (out / "checkpoint").exists()
