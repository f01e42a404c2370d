"""Files that are cut short, lost or replaced in mid-read, and files that must not grow for ever."""

import json
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pytest

import fedsift
from fedsift import protocol
from fedsift.common import files
from fedsift.errors import RunError
from fedsift.models import cache
from fedsift.storage.models import open_model, save_model
from tests.support.runs import cli, deployed, meddling, run

pytestmark = pytest.mark.usefixtures("narrow")


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("name", ["agreement", "schema", "enrolment", "generation-*", "sent.jsonl"])
def test_a_truncated_store_heals(signals, name):
    out = run(signals, out="out").out
    paths = list(out.glob(f"sites/s1/runs/*/{name}"))
    assert paths
    for path in paths:
        halve(path)
    assert run(signals, out="out", resume=True, rounds=4).summary["sites"]["s1"]["accuracy"] > 0.8


def test_a_failed_resume_leaves_the_summary(signals):
    first = run(signals, out="out")
    before = first.summary

    def deaf(request, answer):
        return answer() if isinstance(request, protocol.Describe) else None

    with pytest.raises(RunError):
        run(signals, out="out", resume=True, rounds=4, deadline=0.01, wait=0.1, grid=meddling(deaf))
    assert first.summary == before


def test_closing_again_keeps_the_scores_of_the_first_close(signals):
    def away(site):
        def meddle(request, answer):
            return None if isinstance(request, protocol.Close) else answer()

        return meddling(meddle, only=site)

    first = run(signals, out="out", deadline=0.01, grid=away(0))
    assert first.summary["sites"]["s0"]["accuracy"] is None
    (first.out / "summary.json").unlink()
    again = run(signals, out="out", resume=True, deadline=0.01, grid=away(1))
    assert again.summary["confusion"] == run(signals).summary["confusion"]


@pytest.mark.parametrize("spoil", [halve, Path.unlink, lambda p: p.write_bytes(b"\xff\0[]\n7\n")])
@pytest.mark.parametrize("name", ["history.jsonl", "groups.json", "ledger.csv"])
def test_a_run_is_reported_and_resumed_without_its_side_files(capsys, two_sites, name, spoil):
    spoil(run(two_sites, out="out", rounds=1).out / name)
    assert cli(capsys, "report", "out")[0] == cli(capsys, "status", "out")[0] == 0
    assert "With sift" in Path("out/report.html").read_text()
    assert run(two_sites, out="out", resume=True).summary["rounds"] == 2


@pytest.mark.parametrize("command", ["report", "status"])
def test_a_damaged_summary_is_named(capsys, signals, command):
    halve(run(signals, out="out", rounds=0).out / "summary.json")
    status, _, err = cli(capsys, command, "out")
    assert status == 2 and "summary.json is damaged" in err


def shorten_vectors(path):
    with sqlite3.connect(path) as database:
        database.execute("UPDATE embeddings SET vector = substr(vector, 3)")


@pytest.mark.parametrize("spoil", [halve, shorten_vectors, lambda p: p.write_text("?" * 9000)])
def test_a_damaged_cache_changes_nothing(two_sites, spoil):
    expected = run(two_sites, rounds=0).summary
    spoil(Path("cache/embeddings-1.sqlite"))
    assert run(two_sites, rounds=0).summary == expected


def test_the_cache_drops_its_oldest_entries(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 200_000)
    with cache.Cache() as kept:
        for batch in range(40):
            kept.put({b"%d %d" % (batch, row): np.ones(128, "f4") for row in range(50)})
            kept.trim(in_use=50 * 512)
        assert kept.get(b"0 0", 128) is None and kept.get(b"39 0", 128).sum() == 128
    assert Path("cache/embeddings-1.sqlite").stat().st_size < 300_000


def test_a_store_keeps_only_the_log_of_old_runs(two_sites):
    owners = deployed(two_sites)
    for seed in range(5):
        run(two_sites, rounds=0, seed=seed, sites=2, owners=owners)
    counts = sorted(len(list(each.iterdir())) for each in Path("stores/s0/runs").iterdir())
    assert counts[:2] == [1, 1] and min(counts[2:]) > 3
    assert len(list(Path("stores/s0").glob("runs/*/sent.jsonl"))) == 5


def test_a_model_that_is_being_replaced_is_always_read_whole(signals):
    models = [
        open_model(run(signals, rounds=0, out=f"out{n}", seed=n).out / "model") for n in (0, 1)
    ]
    folder = Path("live")
    save_model(models[0], folder)

    def replace():
        for turn in range(300):
            save_model(models[turn % 2], folder)

    (writer := threading.Thread(target=replace)).start()
    seen = set()
    while writer.is_alive():
        seen.add(open_model(folder).pack())
    assert seen == {each.pack() for each in models}
    assert fedsift.load(folder).classes and len(list(folder.glob("*.safetensors"))) == 1


def test_a_roster_of_format_1_can_have_a_site_erased(capsys):
    cli(capsys, "provision", "keys", "--host", "localhost", "--site", "a", "--site", "b")
    path = Path("keys/coordinator/roster.json")
    old = {k: v for k, v in json.loads(path.read_text()).items() if k != "removed"}
    files.write(path, json.dumps(old | {"format": 1, "sites": {"b": old["sites"]["b"]}}))
    status, out, _ = cli(capsys, "provision", "keys", "--erase", "a")
    assert status == 0 and "erases it as soon as" in out
    assert [each["name"] for each in json.loads(path.read_text())["removed"]] == ["a"]
