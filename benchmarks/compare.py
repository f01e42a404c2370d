"""Every strategy against its paper's baselines: python -m benchmarks.compare DATA TASK

Strategies after the task, written as for `fedsift compare`, give only those rows.
"""

import sys
from itertools import product
from pathlib import Path

from benchmarks.tasks import config_of, print_table, run
from fedsift.config.settings import Config
from fedsift.config.study import overrides
from fedsift.report.comparison import Comparison
from fedsift.report.outputs import Run, read_run

ROUNDS, SEEDS = 20, 3
COMMON = ["local", "fedavg", "fedavg,codec=int4", "scaffold", "ditto", "fedbn", "fedadam"]
FOR_IMAGES = [
    *("fedprox", "cfl", "ifca", "pacfl", "pacfl,pacfl.embedder=false"),
    *("fecfl", "fecfl,fecfl.embedder=false", "fmcl,fmcl.overlap=false", "fmcl"),
]
FOR_SIGNALS = [
    *("fedavg,encoder=head", "fl-fd", "mmfed", "fedmultimodal", "flash", "harmony"),
    *("mfedmc", "mfedmc,fusion=linear"),
    "mfedmc,fusion=linear,mfedmc.modalities=random,mfedmc.sites=random",
]


def compare(data: Path, task: str, entries: list[str]) -> Comparison:
    runs: dict[str, list[Run]] = {entry: [] for entry in entries}
    for seed, entry in product(range(SEEDS), entries):
        name, *pairs = entry.split(",")
        config: Config = {**config_of(task, data), "strategy": name, "rounds": ROUNDS, "seed": seed}
        runs[entry].append(read_run(run(f"compare/{task}/{entry}", config | overrides(pairs))[2]))
    return Comparison(runs, {}, link_speed=1.0)


def main(data: Path, task: str, chosen: list[str]) -> None:
    baselines = FOR_IMAGES if task in ("busi", "imagenette") else FOR_SIGNALS
    header, *rows = compare(data, task, chosen or [*COMMON, *baselines, "sift"]).rows()
    print_table(header, (row for row in rows if row[0] != "(pooled)"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
