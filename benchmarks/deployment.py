"""Four deployed sites on loopback, with TLS and node keys: python -m benchmarks.deployment"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.relay import Relay
from benchmarks.tasks import print_table
from fedsift.common.words import size
from fedsift.config.settings import DEMO, Settings
from fedsift.data.federation import open_federation
from fedsift.data.reading.arrays import write_npz
from fedsift.deploy.credentials import provision
from fedsift.deploy.process import free_port

SITES = ["a", "b", "c", "d"]
IDLE_SECONDS = 60
BIN = Path(sys.executable).parent
TINY_TIMM = ["--strategy=fedavg", "--rounds=4", "--set=encoder=test_resnet", "--set=image-size=16"]
TINY_TIMM += ["--set=embedder=resnet18.a1_in1k"]


@contextmanager
def started(folder: Path, command: str, *arguments: object) -> Iterator[psutil.Popen]:
    environment = os.environ | {"FLWR_HOME": str(folder), "PATH": f"{BIN}:{os.environ['PATH']}"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([BIN / command, *map(str, arguments)], env=environment, **quiet)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@contextmanager
def deployed(
    folder: Path, data: Path, warm: bool, settings: list[str]
) -> Iterator[tuple[psutil.Popen, psutil.Popen, Relay]]:
    """The coordinator, one of the sites, and the relay."""
    relay = Relay()
    provision(folder, "127.0.0.1", relay.port, SITES, [])
    with ExitStack() as stack:
        serve = ["serve", folder, "--listen", f"127.0.0.1:{relay.behind}", "--out", folder / "out"]
        coordinator = stack.enter_context(started(folder, "fedsift", *serve, *settings))
        for name, entry in zip(SITES, sorted(data.iterdir()), strict=True):
            keys = folder / "sites" / name
            command: list[object] = ["fedsift", "join", keys, "--data", entry]
            if not warm:
                command = ["flower-supernode", "--superlink", f"127.0.0.1:{relay.port}"]
                command += ["--port", free_port(), "--root-certificates", keys / "ca.crt"]
                command += ["--auth-supernode-private-key", keys / "site.key"]
                command += ["--node-config", f'data="{entry}" store="{keys}"']
            site = stack.enter_context(started(keys, str(command[0]), *command[1:]))
        yield coordinator, site, relay


def history(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]


def overhead(folder: Path) -> Iterator[list[object]]:
    """A FedAvg round is one exchange. Overhead is its time less that round's in one process."""
    rng, data = np.random.default_rng(0), folder / "images"
    for name in (f"{site}/{label}/{n}.png" for site in SITES for label in "xy" for n in range(8)):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), "u1")).save(data / name)
    with started(
        folder, "fedsift", "run", "--data", data, "--out", folder / "one", *TINY_TIMM
    ) as run:
        run.wait()
    work, stock = median(e["seconds"] for e in history(folder / "one")[2:-1]), 0.0
    for way, warm in (("stock SuperNodes", False), ("warm runner", True)):
        with deployed(folder / way, data, warm, TINY_TIMM) as (coordinator, *_):
            coordinator.wait()
        whole = median(entry["seconds"] for entry in history(folder / way / "out")[2:-1])
        stock = stock or whole - work
        yield [way, f"{whole:.1f}", f"{whole - work:.1f}", f"{stock / (whole - work):.1f}"]


def footprint(folder: Path) -> Iterator[list[object]]:
    data, federation = folder / "signals", open_federation(Settings.of(DEMO))
    data.mkdir()
    for name, source in zip(SITES, federation.names, strict=False):
        write_npz(data / f"{name}.npz", federation.samples(source))
    for strategy in ("sift", "fedavg"):
        settings, peak = [f"--strategy={strategy}", "--rounds=10"], 0
        with deployed(folder / strategy, data, True, settings) as (coordinator, site, relay):
            while coordinator.poll() is None:
                peak = max(
                    peak, sum(p.memory_full_info().pss for p in [site, *site.children(True)])
                )
                time.sleep(1)
        last = history(folder / strategy / "out")[-1]
        ledger, wire = (last["bytes_up"] + last["bytes_down"]) / 4, relay.bytes / 4
        yield [f"{strategy}, 10 rounds", size(peak), size(ledger), size(wire)]
    with deployed(folder / "idle", data, True, ["--set=sites=5"]) as (*_, relay):
        time.sleep(40)
        before = relay.bytes
        time.sleep(IDLE_SECONDS)
        per_day = (relay.bytes - before) / 4 / IDLE_SECONDS * 86_400
        yield ["idle, per day (calculated from one minute)", "", "0 B", size(per_day)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table(["sites", "round, s", "overhead, s", "times less"], overhead(Path(scratch)))
        print()
        header = ["one site with signals", "peak PSS", "ledger", "Fleet port"]
        print_table(header, footprint(Path(scratch)))
