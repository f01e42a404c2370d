"""Keeping a running coordinator's SuperLink and roll in step with its roster."""

import hashlib
import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from fedsift.deploy import process
from fedsift.deploy.credentials import Roster
from fedsift.deploy.runtime import FleetGrid, SuperLink, Unreachable
from fedsift.errors import UserError

log = logging.getLogger("fedsift")


class Admission:
    def __init__(self, credentials: Path, link: SuperLink) -> None:
        self._credentials, self._link = credentials, link
        self._file = credentials / "roster.json"
        self._secret = hashlib.sha256((credentials / "server.key").read_bytes()).digest()
        self._doubts: dict[str, str] = {}
        """The SuperLink's, by key."""
        self._applied: object = None

    def start(self, child: process.Child) -> bool:
        """Register the roster's keys as soon as the SuperLink answers. False if it never does."""
        threading.Thread(target=self._listen, args=[child], daemon=True).start()
        deadline = time.monotonic() + 300
        while child.poll() is None and time.monotonic() < deadline:
            try:
                self._link.admit_only(Roster.read(self._file).sites)
                return True
            except Unreachable:
                time.sleep(0.1)
        return False

    def keep_current(self, grid: FleetGrid, done: threading.Event) -> None:
        """Give the grid its roll now, and again whenever that changes, until `done`."""

        def watch() -> None:
            while not done.wait(0.5):
                try:
                    self._apply(grid)
                except (UserError, OSError, Unreachable) as error:
                    if not done.wait(5):
                        log.warning("The roster could not be applied: %s", error)

        self._apply(grid)
        threading.Thread(target=watch, daemon=True).start()

    def _apply(self, grid: FleetGrid) -> None:
        stat, doubts = self._file.stat(), self._doubts
        version = stat.st_ino, stat.st_mtime_ns, stat.st_size, grid.remembered, doubts
        if version == self._applied:
            return
        roster = Roster.read(self._file)
        if forgotten := roster.roll().forgotten(grid.remembered):
            for name, requested in forgotten:
                log.warning("The roster is from before %r was erased. That site stays out.", name)
                roster.remove(name, requested, erase=True)
            with suppress(OSError):  # a container may have the credentials read-only
                roster.but(format=2).write(self._file)
        self._link.admit_only(roster.sites)

        by_name = {name: doubts[key] for name, key in roster.sites.items() if doubts.get(key)}
        for name, doubt in by_name.items() - grid.roll.doubts.items():
            log.warning("Note: site %r: %s.", name, doubt)
        roll = roster.endorsed(self._credentials.parent / "authority.key").roll()
        grid.roll = roll._replace(doubts=by_name, secret=self._secret)
        self._applied = version

    def _listen(self, child: process.Child) -> None:
        assert child.stdout
        with child.stdout:
            for key, doubt in process.read_records(child.stdout):
                self._doubts = self._doubts | {key: doubt}
