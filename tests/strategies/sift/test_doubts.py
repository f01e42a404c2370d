"""Sites whose labels are wrong, whose sensor is dead, that are there twice, or hold one class."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fedsift
from strategies.sift import config
from tests.support.data import CLASSES, write_site
from tests.support.patients import patients, risk, write_patients
from tests.support.runs import cli, run
from tests.support.visits import Fleet

LABELS = np.arange(120) % 3
FAULTS = {
    "right": LABELS,
    "shuffled": np.random.default_rng(0).permutation(LABELS),
    "swapped": np.array([1, 0, 2])[LABELS],
}


def write_tables(fault, sites=4):
    """The last site is the one with the fault."""
    rng = np.random.default_rng(0)
    Path(fault).mkdir()
    for site in range(sites):
        values = 2.5 * np.eye(3, 6)[LABELS] + 0.2 * rng.normal(size=6) + rng.normal(size=(120, 6))
        labels = FAULTS[fault if site == sites - 1 else "right"]
        np.savez(f"{fault}/s{site}.npz", lab=values, label=np.array(CLASSES)[labels])
    return Path(fault)


def doubts(summary):
    return {note["site"]: note["note"] for note in summary["notes"] if "its labels" in note["note"]}


def answers(model):
    return fedsift.load(model).predict("right/s0.npz").probabilities


@pytest.mark.parametrize(
    "fault, says, visiting",
    [
        ("shuffled", "do not differ", False),
        ("swapped", "'rest' and 'run' swapped", False),
        ("swapped", "'rest' and 'run' swapped", True),
    ],
)
def test_a_site_with_wrong_labels_is_named_and_harms_nobody(fault, says, visiting, monkeypatch):
    def outcome(data, out):
        if not visiting:
            return run(data, rounds=0, out=out).summary, answers(f"{out}/model")
        fleet = Fleet(data, out)
        fleet.visit(*sorted(path.stem for path in data.iterdir()))
        return fleet.summary, answers(fleet.out / "model")

    summary, sound = outcome(write_tables("right", 3), "three")
    assert not doubts(summary)
    summary, guarded = outcome(write_tables(fault), "guarded")
    assert list(doubts(summary)) == ["s3"] and says in doubts(summary)["s3"]

    monkeypatch.setattr(config, "CLEAR_DISAGREEMENT", np.inf)
    _, unguarded = outcome(Path(fault), "unguarded")
    assert 2 * abs(guarded - sound).mean() < abs(unguarded - sound).mean()


def test_several_sites_with_shuffled_labels_do_not_hide_each_other():
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    for site, gap in enumerate([*np.linspace(2.4, 3.8, 8), 3, 3, 3, 3]):
        values = gap * np.eye(3, 6)[LABELS] + rng.normal(size=(120, 6))
        labels = rng.permutation(LABELS) if site >= 8 else LABELS
        np.savez(f"data/s{site:02}.npz", lab=values, label=labels)
    assert sorted(doubts(run("data", rounds=0).summary)) == ["s08", "s09", "s10", "s11"]


def test_a_band_of_sensors_that_is_worn_turned_is_not_taken_for_a_swap():
    """Half a turn exchanges two pairs of the twelve gestures' channels."""
    rng, labels = np.random.default_rng(0), np.arange(480) % 12
    Path("data").mkdir()
    for site in range(4):
        values = 3 * np.eye(12)[labels] + rng.normal(size=(480, 12))
        if site == 3:
            values[:, :4] = np.roll(values[:, :4], 2, axis=1)
        np.savez(f"data/s{site}.npz", band=values, label=labels)
    assert not doubts(run("data", rounds=0).summary)


@pytest.mark.parametrize("visiting", [False, True])
def test_a_hospital_that_writes_the_outcome_the_other_way_round_bends_no_risk(visiting):
    """Though it comes first, and has more patients than the others together."""
    tables = [patients(0, 3000), *(patients(seed) for seed in range(1, 4))]
    tables[0]["label"] = 1 - tables[0].label
    data, fresh = write_patients("data", tables), patients(9, 3000)
    if visiting:
        done = Fleet(data)
        done.visit(*["s0", "s1", "s2", "s3"] * 2)  # the first gradients were made at its model
    else:
        done = run(data, rounds=0)
    assert list(doubts(done.summary)) == ["s0"]
    found = fedsift.load(done.out / "model").predict(fresh.drop(columns="label")).probabilities
    assert abs(found[:, 1] - risk(fresh)).mean() < 0.04


def test_a_dead_sensor_and_a_site_that_is_there_twice_are_named(two_sites, capsys, narrow):
    arrays = dict(np.load(two_sites / "s1.npz"))
    arrays["acc"][..., 2] = 0.25
    write_site(two_sites / "s1.npz", 1, acc=arrays["acc"])
    shutil.copy(two_sites / "s0.npz", two_sites / "s2.npz")
    assert "'s0' and 's2' hold the same samples" in cli(capsys, "check", two_sites)[1]
    notes = [tuple(note.values()) for note in run(two_sites, rounds=0).summary["notes"]]
    assert [site for site, note in notes if "'acc' never changes in '2'" in note] == ["s1"]


def test_a_coordinator_names_a_table_that_is_there_twice_in_another_order():
    tables = [patients(0, 100), patients(1, 100), patients(0, 100)[::-1]]
    notes = run(write_patients("data", tables), rounds=0).summary["notes"]
    assert [note["site"] for note in notes if "that of 's0'" in note["note"]] == ["s2"]


@pytest.mark.parametrize("level", [{}, {"secure-sum": True}])
def test_sites_of_one_class_each_get_models_that_are_as_sure_as_they_are_right(level, capsys):
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    for site, ill in enumerate([0, 0, 1]):
        np.savez(f"data/s{site}.npz", lab=rng.normal(size=(150, 3)) + ill, label=[ill] * 150)
    assert "No site holds two classes" in cli(capsys, "check", "data")[1]
    out = run("data", level, rounds=0, prior="uniform").out
    ill = np.arange(2000) % 2
    fresh = {"lab": rng.normal(size=(2000, 3)) + ill[:, None]}  # 81 % can be told
    for model in ("model", "sites/s0/model", "sites/s2/model"):
        chances = fedsift.load(out / model).predict(fresh).probabilities
        assert np.mean(chances.argmax(axis=1) == ill) > 0.77
        assert chances.max(axis=1).mean() == pytest.approx(0.81, abs=0.06)


def test_a_class_that_no_site_may_sum_is_unlikely_and_not_impossible():
    data = write_tables("right")
    arrays = dict(np.load(data / "s3.npz"))
    arrays["label"][:2] = "fall"
    np.savez(data / "s3.npz", **arrays, split=["train"] * 100 + ["test"] * 20)
    chances = answers(run(data, rounds=0).out / "model")
    assert chances[:, 0] == pytest.approx(1 / 400, rel=0.1)
    assert chances.sum(axis=1) == pytest.approx(1, abs=1e-5)
