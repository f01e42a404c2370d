"""Sites that are never online together, whose data changes, and that leave for good."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedsift
from fedsift.common import files
from fedsift.errors import UserError
from strategies.federation import members
from tests.support.data import CLASSES, write_signals, write_site
from tests.support.runs import cli, run
from tests.support.sheets import ward, wards
from tests.support.visits import Fleet

pytestmark = pytest.mark.usefixtures("narrow")
NAMES = ["s0", "s1", "s2"]


def kinds(requests):
    return [type(request).__name__ for request in requests]


def answers(model, data):
    return fedsift.load(model).predict(data).probabilities


@pytest.fixture
def fleet():
    """Each site has two of three classes."""
    for index, name in enumerate(NAMES):
        write_site(Path("data", f"{name}.npz"), index, n=30, classes=np.roll([0, 1, 2], index)[:2])
    write_site(Path("all.npz"), 9, n=30)
    return Fleet("data", prior="uniform")


def test_visits_in_turn_end_where_an_ordinary_run_does(fleet):
    fleet.visit("s0")
    assert fleet.model("s0").classes == ["rest", "run"] and (fleet.out / "model").exists()
    fleet.visit("s1", "s2", "s0")
    labels = fleet.model("s0").predict("all.npz").labels
    assert np.mean(np.array(labels) == np.resize(CLASSES, 30)) > 0.9
    fleet.visit("s1", "s2", *NAMES, *NAMES)
    plain = run("data", rounds=0, prior="uniform")
    for ours, theirs in [(fleet.out, plain.out), (fleet.store("s0"), plain.out / "sites/s0")]:
        expected = answers(theirs / "model", "all.npz")
        assert answers(ours / "model", "all.npz") == pytest.approx(expected, abs=1e-5)
    assert all(fleet.summary[key] == plain.summary[key] for key in ("confusion", "auc", "groups"))

    fleet.restart()
    assert kinds(fleet.visit("s0")) == ["Describe", "Notice"]
    assert fleet.summary["sites"]["s0"]["visits"] == 5
    (fleet.store("s0") / "model/model.json").write_text("{")
    assert kinds(fleet.visit("s0")) == ["Describe", "Close", "Notice"]
    for spoil in (
        lambda s: files.write(next(s.glob("runs/*/enrolment")), "fedsift"),
        shutil.rmtree,
    ):
        spoil(fleet.store("s0"))
        fleet.visit("s0")
        assert answers(fleet.store("s0") / "model", "all.npz") == pytest.approx(expected, abs=1e-5)


def test_new_samples_classes_and_modalities_are_taken_in(fleet):
    fleet.visit("s0", "s1")
    labels = np.resize(["rest", "swim"], 40)
    write_site(
        Path("data/s1.npz"),
        1,
        n=40,
        classes=[0, 3],
        label=labels,
        lab=np.arange(80.0).reshape(40, 2),
    )
    fleet.visit("s1", "s0")
    assert fleet.model("s0").classes == fleet.summary["classes"] == ["rest", "run", "swim"]
    assert fedsift.load("out/model").modalities == ["acc", "gyro", "lab"]
    assert fleet.federation.tallies["acc"].pool._everyone.counts.tolist() == [12 + 16, 12, 16]
    assert np.sum(fleet.summary["confusion"]) == 6 + 8


def test_a_new_column_is_used_once_everyone_has_visited():
    pulse = np.random.default_rng(0).integers(60, 100, 60)
    fleet = Fleet(wards(a=ward(0), b=ward(1, pulse=pulse)))
    assert kinds(fleet.visit("a", "b")).count("Sign") == 2
    assert fleet.summary["standing"]["next_frame_awaits"] == {"table": ["a"]}
    assert kinds(fleet.visit("a")).count("Sign") == 1
    assert fleet.federation.frames_in_use(["table"])["table"].shape.channels[1] == "pulse"
    assert len(fleet.federation.archive.member("b").deposits) == 1


@pytest.mark.parametrize("small", [32, 1], ids=["at a review", "between reviews"])
def test_a_site_that_drifts_moves_group(small, monkeypatch):
    fleet = Fleet(write_signals(Path("data"), 6, n=30, gyro=None, odd={"turned": True}))
    names = [f"s{index}" for index in range(6)]
    fleet.visit(*names, *names[:5])
    assert fleet.summary["groups"]["acc"] == [["s0", "s2", "s4"], ["s1", "s3", "s5"]]
    write_site(Path("data/s6.npz"), 6, n=30, gyro=None)
    fleet.visit("s6")
    monkeypatch.setattr(members, "SMALL", small)
    reviews = fleet.federation.reviews
    write_site(Path("data/s0.npz"), 0, n=30, gyro=None, turned=True)
    fleet.visit("s0")
    assert fleet.summary["groups"]["acc"] == [["s0", "s1", "s3", "s5"], ["s2", "s4", "s6"]]
    assert (fleet.federation.reviews == reviews) == (small == 1)
    running = fleet.federation.tallies["acc"].pool._everyone
    fleet.restart()
    assert running.scatter == pytest.approx(fleet.federation.tallies["acc"].pool._everyone.scatter)


def test_sites_without_labels_and_private_modalities_visit_too(fleet):
    write_site(Path("data/s2.npz"), 2, label=None)
    assert fleet.visit("s2")[-1].outcome == "early"
    fleet.visit("s0", "s1")
    fleet.visit("s0", private="gyro")
    assert fleet.visit("s2")[-1].outcome == "served" and fleet.model("s2").classes == CLASSES
    assert fleet.federation.tallies["gyro"].signed == ["s1"]


def test_visitors_may_overlap(fleet):
    for name in NAMES:
        fleet.connect(name)
    while fleet.scheduler.poll():
        pass
    assert [fleet.model(name).classes for name in NAMES] == [CLASSES] * 3


def test_a_budget_holds_for_each_visit(fleet):
    for name in ["s0", "s1", "s0"]:
        fleet.visit(name, budget_up=30_000, budget_down=40_000)
        spent = files.read_json(fleet.store(name) / "results.json")
        assert 5000 < spent["bytes_up"] <= 30_000 and spent["bytes_down"] <= 40_000
    assert "budget is too small" in fleet.visit("s2", budget_up=3000)[-1].text


def test_a_site_that_does_not_fit_is_told_why_and_named(fleet, capsys):
    write_site(Path("data/s1.npz"), 1, acc=np.ones((45, 32, 5)))
    notice = fleet.visit("s0", "s1")[-1]
    assert notice.outcome == "refused" and "5 against 3 channels" in notice.text
    assert [(each["site"], each["state"]) for each in fleet.summary["left_out"]] == [
        ("s1", "refused")
    ]
    assert "Site s1 is refused: 'acc' differs" in cli(capsys, "status", "out")[1]
    assert "against 3 channels" in Path("out/report.html").read_text()
    write_site(Path("data/s1.npz"), 1)
    assert fleet.visit("s1")[-1].outcome == "served" and not fleet.summary["left_out"]
    status = json.loads(cli(capsys, "status", fleet.store("s1"), "--json")[1])
    assert status["results"]["accuracy"] == fleet.summary["sites"]["s1"]["accuracy"]
    assert "for training alone" in (fleet.store("s1") / "report.html").read_text()


@pytest.mark.parametrize(
    "settings", [{"strategy": "fedavg"}, {"fusion": "linear"}, {"rounds": 3}, {"encoder": "cnn"}]
)
def test_what_needs_rounds_is_refused(settings):
    with pytest.raises(UserError, match="rounds"):
        Fleet("data", **settings)


class Crash(BaseException):
    pass


def test_a_crash_at_any_write_loses_nothing_and_counts_nothing_twice(monkeypatch):
    fleet = Fleet(write_signals(Path("data"), 2, n=15, gyro=None))
    fleet.visit("s0")
    left, sync = [0], os.fsync

    def fatal(descriptor):
        left[0] -= 1
        if not left[0]:
            raise Crash
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fatal)
    for moment in [*sorted(random.Random(0).sample(range(1, 9), 6)), 11]:
        left[0] = moment
        with pytest.raises(Crash):
            fleet.visit("s1")
        fleet.restart()
    fleet.visit("s1")
    assert fleet.federation.tallies["acc"].pool._everyone.counts.tolist() == [8, 8, 8]


@pytest.mark.parametrize("restarted", [False, True])
def test_a_damaged_members_file_is_set_aside_and_its_site_sends_it_again(fleet, restarted, capsys):
    fleet.visit("s0", "s1")
    path = Path("out/members/s0")
    path.write_bytes(path.read_bytes()[:500])
    if restarted:
        fleet.restart()
    assert fleet.visit("s2", "s1")[-1].outcome == "served"
    assert Path("out/damaged/s0").exists()
    assert "Site s0 is awaited: its file was damaged" in cli(capsys, "status", "out")[1]
    assert "Sign" in kinds(fleet.visit("s0"))
    assert list(fleet.summary["sites"]) == NAMES and not Path("out/damaged/s0").exists()
