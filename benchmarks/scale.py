"""Time and memory as sites, classes and modalities multiply: python -m benchmarks.scale"""

import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.tasks import print_table, run
from fedsift.common.words import percent, size
from fedsift.values import Moments, Signature
from strategies import FMCL, Cohort, Sift
from strategies.maths.averaging import weighted_mean

CLASSES, WIDTH, KINDS = 10, 384, 4


def peak() -> str:
    """Of this process. `ru_maxrss` would be its parent's, if that was higher."""
    status = Path("/proc/self/status").read_text()
    return size(1024 * int(status.partition("VmHWM:")[2].split()[0]))


def group(name: str, sites: int) -> list[object]:
    """Sites of four kinds, each with every class."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES, WIDTH)) + rng.normal(size=(KINDS, 1, WIDTH))
    signatures = [
        Signature(
            vectors=(centres[site % KINDS] + 0.3 * rng.normal(size=centres[0].shape)).astype("f4"),
            classes=list(range(CLASSES)),
            counts=rng.integers(10, 30, CLASSES).tolist(),
        )
        for site in range(sites)
    ]
    scale = Moments(count=1, mean=centres.mean((0, 1)), variance=centres.var((0, 1)) + 1)
    cohort = Cohort("m", [str(site) for site in range(sites)], signatures, scale, CLASSES, rng)
    began = time.perf_counter()
    labels = {"fmcl": FMCL, "sift": Sift}[name]({}).group(cohort).labels
    seconds = time.perf_counter() - began
    right = labels.tolist() == [site % KINDS for site in range(sites)]
    return [name, sites, f"{seconds:.1f}", peak(), right]


def groupings() -> Iterator[list[object]]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for sites in (2_000, 10_000):
            for name in ("fmcl", "sift"):
                yield fresh.submit(group, name, sites).result()


def rounds() -> Iterator[list[object]]:
    rng, first = np.random.default_rng(0), 0.0
    for sites in (100, 300, 1000):
        with tempfile.TemporaryDirectory() as data:
            labels = np.arange(30) % 3
            for site in range(sites):
                signal = rng.normal(size=(30, 32, 3)) + labels[:, None, None]
                np.savez(Path(data, f"{site}.npz"), acc=signal, label=labels)
            _, history, _ = run(f"scale/{sites}", {"data": data, "rounds": 5})
        seconds = median(entry["seconds"] for entry in history[1:-1])
        first = first or seconds / sites
        yield [sites, f"{seconds:.2f}", f"{seconds / sites / first:.2f}"]


def many_classes() -> list[object]:
    """One site, with a table of 1,000 classes of 50 rows."""
    rng, labels = np.random.default_rng(0), np.arange(50_000) % 1000
    table = rng.normal(size=(1000, 32))[labels] + rng.normal(size=(len(labels), 32))
    with tempfile.TemporaryDirectory() as data:
        np.savez(Path(data, "site.npz"), lab=table.astype("f4"), label=labels)
        summary, history, _ = run("scale/classes", {"data": data})
    seconds = sum(entry["seconds"] for entry in history)
    return ["1,000 of 50 rows", peak(), f"{seconds:.0f}", percent(summary["accuracy"])]


def classes() -> Iterator[list[object]]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        yield fresh.submit(many_classes).result()


def modalities() -> Iterator[list[object]]:
    rng, labels, first = np.random.default_rng(0), np.arange(90) % 3, 0.0
    for count in (8, 64):
        with tempfile.TemporaryDirectory() as data:
            for site in "abc":
                signals = rng.normal(size=(count, 90, 32, 3)) + 0.1 * labels[:, None, None]
                arrays = {f"m{index}": signal for index, signal in enumerate(signals)}
                np.savez(Path(data, f"{site}.npz"), allow_pickle=False, label=labels, **arrays)
            _, history, _ = run(f"scale/modalities-{count}", {"data": data, "rounds": 6})
        seconds = median(entry["cpu_seconds"] for entry in history[1:-1])
        first = first or seconds
        yield [count, f"{seconds:.2f}", f"{seconds / first:.1f}"]


def secure_sums() -> Iterator[list[object]]:
    """A whole run on a table of 60 rows a site, with every party in one process."""
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    for sites in (5, 50, 200):
        with tempfile.TemporaryDirectory() as data:
            for site in range(sites):
                table = rng.normal(size=(60, 4)) + labels[:, None]
                np.savez(Path(data, f"{site}.npz"), label=labels, lab=table)
            began = time.process_time()
            run(f"scale/secure-{sites}", {"data": data, "secure-sum": True})
            seconds = time.process_time() - began
        yield [sites, f"{seconds:.0f}", f"{seconds / sites:.2f}"]


def averaging() -> Iterator[list[object]]:
    for uploads in (10, 1000):
        tracemalloc.start()
        weighted_mean(({"w": np.ones(10**6, "f4")}, 1) for _ in range(uploads))
        yield [uploads, size(tracemalloc.get_traced_memory()[1])]
        tracemalloc.stop()


if __name__ == "__main__":
    print_table(["grouping", "sites", "seconds", "peak memory", "true groups found"], groupings())
    print()
    print_table(["sites", "seconds per sift round", "per site, against 100 sites"], rounds())
    print()
    print_table(["classes", "peak memory", "seconds", "accuracy"], classes())
    print()
    print_table(["modalities", "CPU seconds per sift round", "against 8"], modalities())
    print()
    print_table(["sites in a secure sum", "CPU seconds", "per site"], secure_sums())
    print()
    print_table(["uploads of 4 MB", "peak memory of averaging"], averaging())
