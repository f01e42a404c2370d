"""Writing to disk: whole or not at all, with a format number, under names that stay names."""

import csv
import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedsift.errors import UserError

FORMAT = 1
"""Of summaries, histories, receipts and bundles. `fedsift.storage` has the other files'."""


class DamagedError(UserError):
    """A file of ours that cannot be read, though no later version wrote it."""


def write(path: Path, data: bytes | str) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with naming(path), draft.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Have an OSError name this file. That of a full disk names none."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def is_disk_fault(error: BaseException) -> bool:
    """Whether a disk is full or failing. That is nobody's mistake, and may pass."""
    faults = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO
    return isinstance(error, OSError) and error.errno in faults


def keep_private(folder: Path) -> None:
    """Make a folder if need be, and let only its owner in."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        with suppress(PermissionError):  # it is another user's, who has let this one in
            folder.chmod(0o700)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write(path, json.dumps({"format": FORMAT, **content}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError):
        raise DamagedError(f"{path} is damaged. Restore it from a backup.") from None
    check_format(path, content.get("format"))
    return content


def check_format(
    path: Path, number: object, latest: int = FORMAT, unreleased: Collection[int] = ()
) -> None:
    """Raise UserError unless this version reads files of that format number."""
    if number in unreleased:
        raise UserError(f"{path} has format {number}, which no release wrote. Make it anew.")
    if number not in range(1, latest + 1):
        raise UserError(
            f"{path} has format {number}, and this version reads up to {latest}. Upgrade fedsift."
        )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def locked(folder: Path, otherwise: str) -> Iterator[None]:
    """Hold a folder for this process. `otherwise` follows its name in the error."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0.5)  # `is_locked` holds it for a moment
    except Timeout:
        raise UserError(f"{folder} {otherwise}") from None
    with lock:
        yield


def is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def folder_name(name: str) -> str:
    """A single path component for any text. Ordinary names stay as they are."""
    unsafe = r'[\x00-\x1f/\\:*?"<>|%]|^\.|[. ]$'
    safe = re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", name)
    if len(safe.encode()) <= 200:
        return safe
    return f"{safe[:40]}%{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which no text cell can open as a spreadsheet formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    formula = r"(?!-\d+(\.\d+)?$)(\s*[=+\-@]|[\t\r])"
    return f"'{cell}" if isinstance(cell, str) and re.match(formula, cell) else cell
