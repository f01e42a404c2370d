"""python -m benchmarks.papers DATA PAPER [--seeds N]

Prints the paper's tables, and writes them with their curves to runs/benchmarks/papers/PAPER. Run it
again after an interruption, or with more seeds: no finished round is repeated.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import tasks
from benchmarks.papers.protocols import PAPERS, Table
from benchmarks.papers.results import Runs, draw_curves, markdown
from fedsift.api.runs import entry_of
from fedsift.report.outputs import Run, read_run


def run_row(data: Path, table: Table, entry: str, seed: int) -> Run:
    config = table.settings | tasks.config_of(table.task, data) | entry_of(entry) | {"seed": seed}
    print(f"{table.title}: {entry}, seed {seed}", file=sys.stderr)
    _, _, out = tasks.run(f"{table.task}/{entry.partition(',')[0].rpartition(':')[2]}", config)
    return read_run(out)


def main(data: Path, tables: list[Table], seeds: int, out: Path) -> str:
    """Returns the tables as Markdown. The files are written anew after each seed."""
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Runs] = {table.title: {row: [] for row in table.rows} for table in tables}
    text = ""
    for seed in range(seeds):
        for table in tables:
            for row, entry in table.rows.items():
                results[table.title][row].append(run_row(data, table, entry, seed))
        text = "\n".join(markdown(title, runs) for title, runs in results.items())
        (out / "tables.md").write_text(text, encoding="utf-8")
        draw_curves(results, out / "curves.png")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("paper", choices=PAPERS)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    folder = tasks.SCRATCH / "papers" / given.paper
    print(main(given.data, PAPERS[given.paper], given.seeds, folder))
    print(f"These tables and their curves are in {folder}.")
