from itertools import chain
from pathlib import Path

from benchmarks import tasks
from benchmarks.papers.__main__ import main, run_row
from benchmarks.papers.protocols import PAPERS, Table
from benchmarks.papers.results import curve
from fedsift.api.runs import entry_of
from fedsift.data.federation import forget
from server_app.catalogue import configure
from tests.support.data import write_site


def test_a_result_is_reused_only_for_the_same_code_settings_and_data(two_sites, monkeypatch):
    def folder(**changes):
        forget()
        return tasks.run("label", {"data": str(two_sites), "rounds": 0} | changes)[2]

    first = folder()
    written = (first / "summary.json").stat().st_mtime_ns
    assert folder() == first and (first / "summary.json").stat().st_mtime_ns == written
    others = [folder(prior="uniform")]
    write_site(two_sites / "s0.npz", 9)
    others.append(folder())
    monkeypatch.setattr(tasks, "_code", lambda: "other")
    assert len({first, *others, folder()}) == 4


def test_every_row_of_the_papers_tables_has_valid_settings():
    for table in chain(*PAPERS.values()):
        for entry in table.rows.values():
            assert configure(table.settings | tasks.TASKS[table.task][1] | entry_of(entry))


def test_a_papers_command_writes_its_tables_and_curves(two_sites, monkeypatch, narrow):
    monkeypatch.setitem(tasks.TASKS, "tiny", (two_sites.name, {}))
    rows = {"All": "fedavg", "Few": "fmcl-mfedmc"}
    table = Table("Tiny", "tiny", {"rounds": 2, "encoder": "head"}, rows)
    text = main(two_sites.parent, [table], 1, Path("paper"))
    run = run_row(two_sites.parent, table, "fedavg", 0)
    assert f"| All | {100 * run.summary['accuracy']:.1f} |" in text and "| 2 of 2 |" in text
    assert curve(run)[-1] == (run.history[-2]["bytes_up"], run.summary["accuracy"])
    assert Path("paper/tables.md").read_text() == text and Path("paper/curves.png").exists()
