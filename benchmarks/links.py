"""Real processes on bad links: python -m benchmarks.links [visits|upload|faults]"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np
import psutil

import fedsift
from benchmarks.deployment import started
from benchmarks.relay import Relay
from benchmarks.tasks import print_table
from fedsift import files
from fedsift.data.arrays import write_npz
from fedsift.data.federation import open_federation
from fedsift.deploy.credentials import provision
from fedsift.report.words import size
from fedsift.settings import DEMO, Settings
from fedsift.study import CLIENT_APP, SERVER_APP, project_text
from strategies.standing.archive import Archive

SLOW = 64_000, 0.3
KILLS = 20
Rows = Iterator[list[object]]
LARGE_NETWORK = """from torch import nn
def make(shape, classes):
    inner = 10**6 // (shape[0] * shape[1] + classes)
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1], inner), nn.Linear(inner, classes))
"""  # noqa: E501


class Fleet:
    """Sites a and b with the demo's recordings, behind a relay."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.relay, self.out = folder, Relay(), folder / "out"
        self._source = open_federation(Settings.of(DEMO))
        provision(folder, "127.0.0.1", self.relay.port, ["a", "b"], [])
        self.give("a", 0)
        self.give("b", 1)

    def give(self, site: str, wearer: int) -> None:
        write_npz(self.folder / f"{site}.npz", self._source.samples(self._source.names[wearer]))

    def serve(self, *more: object) -> AbstractContextManager[psutil.Popen]:
        where = "--listen", f"127.0.0.1:{self.relay.behind}", "--out", self.out
        return started(self.folder, "fedsift", "serve", self.folder, *more, *where)

    def join(self, site: str, *more: str) -> AbstractContextManager[psutil.Popen]:
        keys, data = self.folder / "sites" / site, self.folder / f"{site}.npz"
        return started(keys, "fedsift", "join", keys, "--data", data, "--once", *more)

    def visit(self, site: str, *more: str) -> list[object]:
        """Exit status, seconds and bytes."""
        began, before = time.monotonic(), self.relay.bytes
        with self.join(site, *more) as process:
            status = process.wait()
        return [status, f"{time.monotonic() - began:.1f}", size(self.relay.bytes - before)]

    def state(self) -> tuple[list[list[int]], bytes]:
        """The class counts that the coordinator holds, and b's predictions."""
        sent = (c for m in Archive(self.out).members() for c in m.contributions.values())
        model = fedsift.load(self.folder / "sites/b/store/model")
        found = model.predict(self.folder / "a.npz").probabilities
        return sorted(c.signature.counts for c in sent if c.signature), np.round(found, 4).tobytes()


def visits(folder: Path) -> Rows:
    for link, (bits, delay) in {"loopback": (np.inf, 0.0), "64 kbit/s, 300 ms": SLOW}.items():
        fleet = Fleet(folder / str(delay))
        with fleet.serve("--standing"):
            fleet.visit("a")
            fleet.relay.rate, fleet.relay.delay = bits / 8, delay
            yield [f"first visit, {link}", *fleet.visit("b")]
            yield [f"nothing new, {link}", *fleet.visit("b")]


def upload(folder: Path) -> Rows:
    """One FedAvg round with a million weights. Only the upload is throttled."""
    fleet, study = Fleet(folder), folder / "study"
    files.write(study / "pyproject.toml", project_text("", "", (SERVER_APP, CLIENT_APP), []))
    files.write(study / "large.py", LARGE_NETWORK)
    arrays = dict(np.load(folder / "a.npz"))
    np.savez(folder / "a.npz", acc=arrays["acc"], label=arrays["label"])
    settings = ["strategy=fedavg", "encoder=large:make", "codec=none", "rounds=1", "sites=1"]
    with (
        fleet.serve(study, *(f"--set={each}" for each in [*settings, "deadline=900"])) as serve,
        fleet.join("a", "--set=allow-code=true"),
    ):
        while not (fleet.out / "checkpoint").exists():
            time.sleep(0.02)
        fleet.relay.rate, fleet.relay.delay = SLOW[0] / 8, SLOW[1]
        began, history = time.monotonic(), fleet.out / "history.jsonl"
        while serve.poll() is None and '"round": 1' not in (
            history.read_text() if history.exists() else ""
        ):
            time.sleep(0.02)
        seconds, fleet.relay.rate = time.monotonic() - began, np.inf
        status = serve.wait()
    rows = (fleet.out / "ledger.csv").read_text().splitlines()
    sent = sum(int(row.split(",")[-2]) for row in rows if ",encoder," in row)
    yield ["an upload, 64 kbit/s, 300 ms", status, f"{seconds:.0f}", size(sent)]


def faults(folder: Path) -> Rows:
    """b's data changes before each visit. The end must be that of undisturbed visits."""
    calm, rough, rng = Fleet(folder / "calm"), Fleet(folder / "rough"), random.Random(0)
    plan = ["the link is cut"] * 5 + ["the site is killed", "the coordinator is killed"] * KILLS
    same = dict.fromkeys(plan, 0)
    with calm.serve("--standing"), ExitStack() as stack:
        coordinator = stack.enter_context(rough.serve("--standing"))
        for fleet in (calm, rough):
            fleet.visit("a")
        for turn, fault in enumerate(plan):
            for fleet in (calm, rough):
                fleet.give("b", 1 + turn % 19)
            before = calm.relay.bytes
            calm.visit("b")
            moment = rough.relay.bytes + rng.uniform(0, calm.relay.bytes - before) ** rng.choice(
                [1, 0.9]
            )
            rough.relay.cut_at = moment if fault == "the link is cut" else np.inf
            with rough.join("b") as site:
                while site.poll() is None and rough.relay.bytes < moment:
                    time.sleep(0.002)
                time.sleep(rng.uniform(0, 0.3))
                if fault == "the coordinator is killed":
                    coordinator.kill()
                    coordinator.wait()
                    coordinator = stack.enter_context(rough.serve("--standing"))
                if fault == "the site is killed" and site.poll() is None:
                    site.kill()
                status = site.wait()
            if fault == "the site is killed":
                status = rough.visit("b")[0]
            same[fault] += status == 0 and rough.state() == calm.state()
    yield from ([fault, plan.count(fault), count] for fault, count in same.items())


if __name__ == "__main__":
    costs = ["", "exit status", "seconds", "bytes"]
    tables = {visits: costs, upload: costs, faults: ["in a visit", "times", "same end"]}
    for measure, header in tables.items():
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                print_table(header, measure(Path(scratch)))
