"""What `fedsift check` costs on large files, beside pandas: python -m benchmarks.reading"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tasks import print_table
from fedsift.cli.data import check
from fedsift.data.federation import forget


def recordings(root: Path, sites: int, files: int, dated: bool) -> None:
    """1.1 million rows in all, of six channels at 50 Hz."""
    rng, rows = np.random.default_rng(0), 1_100_000 // (sites * files)
    for site, file in np.ndindex(sites, files):
        channels = [f"{sensor}_{axis}" for sensor in ("acc", "gyro") for axis in "xyz"]
        table = pd.DataFrame(rng.normal(size=(rows, 6)).round(6), columns=channels)
        seconds = (np.arange(rows) / 50).round(2)
        start = pd.Timestamp("2026-01-31") + pd.Timedelta(days=file)
        table.insert(0, "time", start + pd.to_timedelta(seconds, "s") if dated else seconds)
        table["label"] = np.array(["rest", "run", "walk"])[np.arange(rows) // 3000 % 3]
        (root / f"site-{site}").mkdir(parents=True, exist_ok=True)
        table.to_csv(root / f"site-{site}" / f"{file}.csv", index=False)


def table(root: Path, worded: bool) -> None:
    rng, rows = np.random.default_rng(0), 1_000_000
    made = pd.DataFrame(rng.normal(size=(rows, 10)).round(3), columns=[*"abcdefghij"])
    if worded:
        made["i"] = rng.choice(["Male", "Female"], rows)
        made["j"] = rng.choice(["typical", "atypical", "absent"], rows)
    made["label"] = np.where(made["a"] + rng.normal(size=rows) > 0, "ill", "well")
    (root / "site").mkdir(parents=True)
    made.to_csv(root / "site" / "samples.csv", index=False)


def fastest(*ways: Callable[[], object]) -> list[float]:
    """CPU seconds of each, at the best of three turns."""
    seconds = np.zeros((3, len(ways)))
    for turn, index in np.ndindex(seconds.shape):
        forget()
        began = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            ways[index]()
        seconds[turn, index] = time.process_time() - began
    return list(seconds.min(axis=0))


def whole_process(*arguments: str) -> tuple[float, float]:
    """CPU seconds and peak MB. It is started by a small process, since a child inherits a peak."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3);"
        " used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        " print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)"
    )
    command = [sys.executable, "-c", script, sys.executable, *arguments]
    seconds, peak = subprocess.run(command, check=True, capture_output=True).stdout.split()
    return float(seconds), float(peak)


def row(name: str, write: Callable[[Path], None]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        files = sorted(Path(folder).rglob("*.csv"))
        plain, ours = fastest(lambda: [*map(pd.read_csv, files)], lambda: check(folder))
        seconds, peak = whole_process("-m", "fedsift", "check", folder)
        size = sum(map(os.path.getsize, files)) / 1e6
    figures = f"{size:.0f} {plain:.2f} {ours:.2f} {ours / plain:.1f} {seconds:.1f} {peak:.0f}"
    return [name, *figures.split()]


def main() -> None:
    cases: dict[str, Callable[[Path], None]] = {
        "recordings, 1 file": lambda root: recordings(root, 1, 1, dated=False),
        "recordings, 4 sites of 10 files": lambda root: recordings(root, 4, 10, dated=False),
        "the same, with dates for a clock": lambda root: recordings(root, 4, 10, dated=True),
        "a million rows of 10 numbers": lambda root: table(root, worded=False),
        "the same, with 2 columns of words": lambda root: table(root, worded=True),
    }
    print_table(
        ["data", "MB", "read_csv, s", "check, s", "times", "the command, s", "its peak, MB"],
        (row(name, write) for name, write in cases.items()),
    )


if __name__ == "__main__":
    main()
