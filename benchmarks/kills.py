"""SIGKILL at random moments, then resume: python -m benchmarks.kills"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.tasks import print_table

KILLS = 20


def demo(out: Path, seconds: float | None = None) -> None:
    command = [
        sys.executable,
        "-m",
        "fedsift",
        "run",
        "--rounds",
        "10",
        "--resume",
        "--out",
        str(out),
    ]
    with suppress(subprocess.TimeoutExpired):  # on a timeout, subprocess sends SIGKILL
        subprocess.run(command, check=True, capture_output=True, timeout=seconds)


def main(folder: Path) -> None:
    demo(folder / "fills-the-cache")
    began = time.monotonic()
    demo(folder / "unbroken")
    whole, expected = time.monotonic() - began, (folder / "unbroken/summary.json").read_bytes()
    rng, killed, same = random.Random(0), Counter[str](), Counter[str]()
    for number in range(KILLS):
        out = folder / str(number)
        demo(out, rng.uniform(0, whole))
        stages = {"summary.json": "after the summary", "checkpoint": "in the rounds or the close"}
        found = (stage for file, stage in stages.items() if (out / file).exists())
        stage = next(found, "before the first checkpoint")
        demo(out)
        killed[stage] += 1
        same[stage] += (out / "summary.json").read_bytes() == expected
    rows = [[stage, killed[stage], same[stage]] for stage in killed]
    print_table(["killed", "runs", "same summary, byte for byte"], rows)
    sys.exit(same != killed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
