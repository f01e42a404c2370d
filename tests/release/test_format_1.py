"""What a release stored keeps opening, and what was written for it keeps running.

The archives in `release` were written by commit ac15685, with the scripts beside them.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fedsift
from fedsift.deploy.credentials import Bundle, Roster
from strategies import Strategy
from tests.support.runs import ROOT, Outputs, cli, run

ARCHIVE = ROOT / "tests/release/format-1.zip"
EXPECTED = json.loads(zipfile.Path(ARCHIVE, "expected.json").read_text())
READINGS = ROOT / "tests/release/format-1-readings.zip"
EXPECTED["models"] |= json.loads(zipfile.Path(READINGS, "readings.json").read_text())


@pytest.fixture(autouse=True)
def unpacked(scratch):
    shutil.unpack_archive(ARCHIVE)
    shutil.unpack_archive(READINGS)


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_model_predicts_as_it_did(name):
    expected = EXPECTED["models"][name]
    found = fedsift.load(f"models/{name}").predict(expected["data"])
    assert found.labels == expected["labels"]
    assert found.probabilities == pytest.approx(np.array(expected["probabilities"]), abs=1e-3)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_half_finished_run_goes_on_to_the_end(name):
    config, whole = EXPECTED["runs"][name].values()
    before = Outputs(Path(config["out"])).history
    done = run(config["data"], config, resume=True)
    assert done.history[:3] == before
    assert [entry["answered"] for entry in done.history] == [3] * 6
    assert not done.troubles
    assert done.summary["groups"] == whole["groups"]
    if name == "cfl":  # nothing that it does has changed since
        assert done.summary["confusion"] == whole["confusion"]
        assert done.summary["auc"] == pytest.approx(whole["auc"], abs=0.01)
    assert done.summary["accuracy"] > whole["accuracy"] - 0.08
    site = sorted(Path(config["data"]).iterdir())[0]
    assert len(fedsift.load(done.out / "sites/a/model").predict(site).labels) == 27


def test_a_model_of_that_release_can_be_adapted(capsys):
    assert cli(capsys, "adapt", "models/weighted", "signals/b.npz", "--out", "new")[0] == 0
    assert len(fedsift.load("new").predict("signals/b.npz").labels) == 27


def test_a_finished_run_and_a_comparison_are_reported_and_extended(capsys):
    assert cli(capsys, "report", "both")[0] == cli(capsys, "report", "both/sift/seed-0")[0] == 0
    command = ["compare", "--data=several", "--strategy=sift", "--rounds=1", "--out=both"]
    status, out, _ = cli(capsys, *command, "--seeds=2", "--resume")
    assert status == 0 and "of 2 seeds" in out


@pytest.mark.parametrize("strategy", ["sift", "custom:Custom", "needy:Needy"])
def test_a_study_runs_with_the_strategies_that_came_with_it(capsys, strategy):
    assert cli(capsys, "run", "study", "--strategy", strategy)[0] == 0
    done = Outputs(Path("study/out"))
    assert done.summary["rounds"] == 2 and done.summary["accuracy"] > 0.6
    assert done.history[2]["uploads"]


def test_the_example_server_app_runs(capsys):
    project = Path("study/pyproject.toml")
    project.write_text(project.read_text().replace("server_app:app", "own_server:app"))
    status, out, _ = cli(capsys, "run", "study")
    assert status == 0 and "After 2 rounds, accuracy is" in out


class Flags(Strategy):
    def plan(self):
        flags = {"signature": "classes", "head_start": True, "train": "on-collect", "impact": True}
        return super().plan().but(fusion="weighted", bits=8, **flags)

    def average(self, round, part, updates):
        part.memory["rounds"] = part.memory.get("rounds", 0) + 1
        super().average(round, part, updates)


def test_a_strategy_made_of_the_plans_flags_runs():
    done = run("signals", strategy=f"{__name__}:Flags", rounds=3)
    assert done.summary["accuracy"] > 0.85
    assert done.state.parts["acc"].memory == {"rounds": 3}
    assert set(done.history[1]["impact"]) == {"acc", "gyro"}


def test_a_field_that_a_plan_no_longer_has_is_named():
    with pytest.raises(fedsift.UserError, match=r"no field 'proximal'.*CHANGELOG"):
        Flags({}).plan().but(proximal=0.01)


def test_a_roster_and_a_bundle_open_and_the_roster_can_be_changed(capsys):
    bundle = Bundle.read(Path("keys/sites/a/site.json"))
    assert (bundle.name, bundle.coordinator) == ("a", "localhost:9092")
    before = Roster.read(Path("keys/coordinator/roster.json"))
    assert cli(capsys, "provision", "keys", "--site", "c", "--revoke", "b")[0] == 0
    after = Roster.read(Path("keys/coordinator/roster.json"))
    assert sorted(after.sites) == ["a", "c"] and after.sites["a"] == before.sites["a"]


def test_the_archive_holds_no_private_key():
    assert not any(b"PRIVATE" in p.read_bytes() for p in Path("keys").rglob("*") if p.is_file())
