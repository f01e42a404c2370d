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
    command = [sys.executable, "-m", "fedsift", "run", "--rounds=10", "--resume", f"--out={out}"]
    with suppress(subprocess.TimeoutExpired):  # on a timeout, subprocess sends SIGKILL
        subprocess.run(command, check=True, capture_output=True, timeout=seconds)


def main(folder: Path) -> None:
    demo(folder / "fills-the-cache")
    began = time.monotonic()
    demo(folder / "unbroken")
    whole, expected = time.monotonic() - began, (folder / "unbroken/summary.json").read_bytes()
    rng, killed, same = random.Random(0), Counter[str](), Counter[str]()
    while killed.total() < KILLS:
        out = Path(tempfile.mkdtemp(dir=folder))
        demo(out, rng.uniform(0, whole))
        if (out / "summary.json").exists():
            continue  # too late to be a test
        stage = f"{'after' if (out / 'checkpoint').exists() else 'before'} the first checkpoint"
        demo(out)
        killed[stage] += 1
        same[stage] += (out / "summary.json").read_bytes() == expected
    rows = [[stage, killed[stage], same[stage]] for stage in killed]
    print_table(["killed", "runs", "same summary, byte for byte"], rows)
    sys.exit(same != killed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
