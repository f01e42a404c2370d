"""Real processes on bad links: python -m benchmarks.links [visits|uploads|pause|faults]"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import fedsift
from benchmarks.deployment import started
from benchmarks.relay import Relay
from benchmarks.tasks import print_table
from client_app import app
from fedsift.common import files
from fedsift.common.words import size
from fedsift.config.settings import DEMO, Settings
from fedsift.config.study import CLIENT_APP, SERVER_APP, project_text
from fedsift.data.federation import open_federation
from fedsift.data.reading.arrays import write_npz
from fedsift.deploy.credentials import Bundle, provision
from fedsift.deploy.site import caller
from fedsift.report.outputs import read_history
from fedsift.storage.standing import Archive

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

    def visit_in_process(self, site: str) -> list[object]:
        """The same for a program's second visit, which has nothing left to import."""
        keys, data = self.folder / "sites" / site, self.folder / f"{site}.npz"
        with caller(keys, data, None, {}, app, visits=True) as calling:
            calling.visit()
            began, before = time.monotonic(), self.relay.bytes
            calling.visit()
        return [0, f"{time.monotonic() - began:.1f}", size(self.relay.bytes - before)]

    def state(self) -> tuple[list[list[int]], bytes]:
        """The class counts that the coordinator holds, and b's predictions."""
        signatures = []
        for member in Archive(self.out).members():
            signatures += [deposit.contribution.signature for deposit in member.deposits.values()]
        counts = sorted(signature.counts for signature in signatures if signature)
        model = fedsift.load(self.folder / "sites/b/store/model")
        probabilities = model.predict(self.folder / "a.npz").probabilities
        return counts, np.round(probabilities, 4).tobytes()


def visits(folder: Path) -> Rows:
    for link, (bits, delay) in {"loopback": (np.inf, 0.0), "64 kbit/s, 300 ms": SLOW}.items():
        fleet = Fleet(folder / str(delay))
        with fleet.serve("--standing"):
            fleet.visit("a")
            fleet.relay.rate, fleet.relay.delay = bits / 8, delay
            yield [f"first visit, {link}", *fleet.visit("b")]
            yield [f"nothing new, {link}", *fleet.visit("b")]
            yield [f"nothing new, from a running program, {link}", *fleet.visit_in_process("b")]


def uploads(folder: Path) -> Rows:
    """A FedAvg round with a million weights, which only site a sends over the slow link."""
    for deadline in (20, 900):
        fleet, study = Fleet(folder / str(deadline)), folder / "study"
        files.write(study / "pyproject.toml", project_text("", "", (SERVER_APP, CLIENT_APP), []))
        files.write(study / "large.py", LARGE_NETWORK)
        bundle = fleet.folder / "sites/b/site.json"
        Bundle(name="b", coordinator=f"127.0.0.1:{fleet.relay.behind}").write(bundle)
        settings = "strategy=fedavg", "encoder=large:make", "rounds=1", f"deadline={deadline}"
        with (
            fleet.serve(study, *(f"--set={pair}" for pair in settings)) as serve,
            fleet.join("a", "--set=allow-code=true", "--set=private=gyro"),
            fleet.join("b", "--set=allow-code=true", "--set=private=gyro"),
        ):
            _await_rounds(serve, fleet.out, 1)
            fleet.relay.rate, fleet.relay.delay = SLOW[0] / 8, SLOW[1]
            before, after = _await_rounds(serve, fleet.out, 2)[:2]
        sent = size(after["bytes_up"] - before["bytes_up"])
        yield [deadline, f"{after['seconds']:.0f}", after["answered"], sent]


def pause(folder: Path) -> Rows:
    fleet = Fleet(folder)
    with fleet.serve("--rounds=4") as serve, fleet.join("a") as a, fleet.join("b") as b:
        _await_rounds(serve, fleet.out, 2)
        both = [serve, *serve.children()]
        for process in both:
            process.suspend()
        time.sleep(100)
        for process in both:
            process.resume()
        yield [100, serve.wait(), a.wait(), b.wait(), read_history(fleet.out)[-1]["answered"]]


def _await_rounds(serve: psutil.Popen, out: Path, count: int) -> list[dict[str, Any]]:
    while len(history := read_history(out)) < count and serve.poll() is None:
        time.sleep(0.02)
    return history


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
            share = rng.random() ** rng.choice([1, 3])  # the uploads come early
            moment = rough.relay.bytes + share * (calm.relay.bytes - before)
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
    tables = {
        visits: ["", "exit status", "seconds", "bytes"],
        uploads: ["deadline, s", "round, s", "sites that answered", "uploaded"],
        pause: ["coordinator paused, s", "its exit status", "a's", "b's", "sites at the close"],
        faults: ["in a visit", "times", "same end"],
    }
    for measure, header in tables.items():
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                print_table(header, measure(Path(scratch)))
