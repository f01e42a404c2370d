"""What sift does in a run, and the yardstick that it is held to."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fedsift
from fedsift.common.references import reference_to
from strategies import BaseRecipe, Round, Sift
from strategies.method import method_of
from tests.strategies.rounds.test_budgets import least
from tests.strategies.test_strategies import HALVES, bid
from tests.support.data import waves, write_images, write_signals, write_site
from tests.support.runs import run


def test_alone_is_the_same_for_every_strategy(two_sites):
    found = [
        run(two_sites, strategy=name, rounds=1).summary
        for name in ("sift", "local", "mfedmc", "fl-fd")
    ]
    assert len({str([s["alone_accuracy"] for s in each["sites"].values()]) for each in found}) == 1


def test_sift_serves_every_group_and_starves_no_site():
    last = {(f"s{i:02}", m): 0 for i in range(20) for m in "xy"}
    for number in range(1, 41):
        bids = [
            bid(s, m, loss=int(s[1:]), impact=m == "x", waited=number - used, group=s == "s00")
            for (s, m), used in last.items()
        ]
        chosen = Sift({}).select(Round(number, bids, np.random.default_rng(0)))
        assert len(chosen) == 10
        assert len({(each.modality, each.group) for each in chosen}) == 4
        last |= {(each.site, each.modality): number for each in chosen}
    assert min(last.values()) > 30


def test_sift_groups_only_the_modality_that_differs(tmp_path):
    turned = write_signals(tmp_path / "turned", 6, odd={"turned": True})
    groups = run(turned, rounds=0).summary["groups"]
    assert groups["acc"] == HALVES
    assert len(groups["gyro"]) == 1


def test_sift_answers_classes_that_a_site_never_labelled_before_any_round(tmp_path):
    data = write_signals(tmp_path / "data", 6, n=60)
    summary = run(data, rounds=0, classes_per_site=2, prior="uniform").summary
    assert summary["alone_accuracy"] < 0.7
    assert summary["accuracy"] > 0.95


def test_rounds_stop_by_themselves_where_they_do_not_help_and_change_nothing(two_sites):
    none, auto, five = (run(two_sites, rounds=rounds) for rounds in (0, "auto", 5))
    assert (auto.summary["rounds"], five.summary["rounds"]) == (3, 5)
    assert not auto.history[3]["uploads"] and five.history[5]["uploads"]
    assert run(two_sites, out=auto.out, rounds="auto", resume=True).summary == auto.summary
    assert none.summary["confusion"] == auto.summary["confusion"] == five.summary["confusion"]
    assert run(two_sites, strategy="fedavg", encoder="head", rounds="auto").summary["rounds"] == 30


def test_rounds_go_on_while_held_out_samples_gain_and_encoders_count_only_if_that_is_clear():
    member = SimpleNamespace(notes=[], contributions={"acc": None})
    schema = SimpleNamespace(modalities={})

    def review(mended, broken):
        state = SimpleNamespace(
            hyperparameters={}, memory={}, members={"a": member}, schema_=schema
        )
        method = method_of(Sift({}).run_terms())
        for round, count in enumerate(mended, 1):
            mixes = [[0, count, 0, 0, 0], [0, broken, 9, 9, 9], [0] * 5]
            method.review(state, round, [np.array(mixes, "f4")])
            if state.settled:
                return round, state.hyperparameters["encoder_weight"]
        return None

    assert review([10, 15, 20, 25, 30, 30, 30, 30, 30], broken=10) == (8, 0.5)  # 20 / sqrt(40) > 3
    assert review([10, 15, 20, 20, 20, 20, 20], broken=10) == (6, 0)
    assert review([5, 5, 5, 5], broken=10) == (3, 0)


def test_under_a_tight_budget_a_site_sends_the_sums_that_matter_most(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(45) % 3
    for site in range(3):
        noise = {name: rng.normal(size=(45, 32, 2)) for name in ("a", "gyro")}
        write_site(
            tmp_path / "data" / f"s{site}.npz", site, acc=None, b=waves(rng, labels), **noise
        )
    budget = least(tmp_path / "data", "up") + 1000
    done = run(tmp_path / "data", budget_up=budget, rounds=0)
    assert [list(member.contributions) for member in done.state.members.values()] == [["b"]] * 3
    assert 0 < len(done.state.members["s0"].contributions["b"].scatter.steps) < 11


def test_several_labels_get_calibrated_probabilities_and_never_none(tmp_path):
    def draw(rng, count):
        targets = np.eye(3, dtype=bool)[rng.choice(3, count, p=[0.5, 0.3, 0.2])]
        targets[:, 2] |= rng.random(count) < 0.15
        return rng.normal(size=(count, 32, 3)) + 0.25 * targets[:, None], targets

    rng = np.random.default_rng(0)
    for site in range(4):
        acc, targets = draw(rng, 250)
        write_site(tmp_path / "data" / f"s{site}.npz", 0, acc=acc, gyro=None, label=targets)
    acc, targets = draw(rng, 2000)
    found = fedsift.load(run(tmp_path / "data").out / "sites/s0/model").predict({"acc": acc})
    bins = (5 * found.probabilities).astype(int).ravel()
    errors = np.bincount(bins, (found.probabilities - targets).ravel())
    assert np.abs(errors).sum() / targets.size < 0.05
    assert all(found.labels) and any("|" in label for label in found.labels)


def test_several_labels_are_learned_from_a_dozen_samples_a_site(tmp_path):
    for site in range(3):
        rng = np.random.default_rng(site)
        targets = rng.random((112, 3)) < 0.5
        table, split = 4 * targets + rng.normal(size=(112, 3)), ["train"] * 12 + ["test"] * 100
        write_site(
            tmp_path / "data" / f"s{site}.npz", 0, acc=table, gyro=None, label=targets, split=split
        )
    summary = run(tmp_path / "data", rounds=0).summary
    assert summary["accuracy"] > max(summary["alone_accuracy"], 0.7)


def test_a_site_that_gets_no_sums_is_named(signals):
    write_site(signals / "judge.npz", 9, split=["test"] * 45)
    summary = run(signals, min_class_size=13, rounds="auto").summary
    assert summary["rounds"] == 0  # such small classes are in no update either
    assert sum("gets no other site's sums" in note["note"] for note in summary["notes"]) == 5


def test_any_recipe_runs_under_sift(signals):
    class Idle(Sift):
        class Recipe(BaseRecipe):
            def train(self, task):
                return task.weights

    done = run(signals, strategy=reference_to(Idle))
    assert not done.state.parts["acc"].encoders[0].weights["bias"].any()
    assert done.summary["accuracy"] > 0.9


def test_alone_owes_nothing_to_the_federation(signals, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    write_site(signals / "s0.npz", 0, n=150, acc=waves(rng, labels, noise=6) / 4, gyro=None)
    (tmp_path / "only").mkdir()
    (tmp_path / "only/s0.npz").write_bytes((signals / "s0.npz").read_bytes())
    found = [run(data, rounds=0).summary["sites"]["s0"] for data in (signals, tmp_path / "only")]
    assert 0.4 < found[0]["alone_accuracy"] == found[1]["alone_accuracy"] < 1


def test_alone_learns_a_table_that_no_line_divides(tmp_path):
    table = np.random.default_rng(0).uniform(-1, 1, (600, 3))
    label = (np.floor(2 * table[:, :2]).sum(axis=1) % 2).astype(int)
    write_site(tmp_path / "data/s0.npz", 0, acc=table, gyro=None, label=label)
    summary = run(tmp_path / "data", rounds=0).summary
    assert min(summary["alone_accuracy"], summary["accuracy"]) > 0.7  # a line gets half


def test_a_wide_embedding_is_standardised_and_projected(tmp_path):
    done = run(
        write_images(tmp_path / "data"), embedder="tests.support.models:wide", precision="float32"
    )
    assert done.state.members["a"].contributions["image"].signature.vectors.shape == (2, 512)
    assert len(done.state.schema_.wide["image"].mean) == 600
    assert done.state.scales["image"].variance.mean() == pytest.approx(1, abs=0.3)
    assert fedsift.load(done.out / "model").predict(tmp_path / "data/b").labels[7:9] == [
        "blue",
        "green",
    ]


def test_a_plan_without_a_head_start_delivers_none(signals):
    class Without(Sift):
        def plan(self):
            return super().plan().but(head_start=False)

    with_one, without = (run(signals, strategy=reference_to(each)) for each in (Sift, Without))
    assert with_one.bytes("down", purpose="head-start") > 0
    assert without.bytes("down", purpose="head-start") == 0


def test_sift_does_not_harm_a_site_that_labels_differently(tmp_path):
    data = write_signals(tmp_path / "data", 5, n=150)
    write_site(data / "odd.npz", 9, n=150, shift=1)
    odd = run(data, rounds=8).summary["sites"]["odd"]
    assert odd["accuracy"] >= odd["alone_accuracy"] - 0.07


def test_a_shared_model_without_sums_is_about_as_sure_as_it_is_right(narrow):
    """One sample a class at each site is too few to be summed, so only the rounds teach it."""
    rng, labels = np.random.default_rng(0), np.arange(12)
    centres = rng.normal(size=(12, 1, 6))
    Path("data").mkdir()
    for site in range(5):
        signals = centres + 0.5 * rng.normal(size=(12, 1, 6)) + rng.normal(size=(12, 16, 6))
        np.savez(f"data/s{site}.npz", acc=signals, label=labels + 10, split=["train"] * 12)
    model = fedsift.load(run("data", rounds=12).out / "model")
    labels = np.tile(labels, 20)
    fresh = centres[labels] + 0.5 * rng.normal(size=(240, 1, 6)) + rng.normal(size=(240, 16, 6))
    chances = model.predict({"acc": fresh}).probabilities
    assert chances.max(axis=1).mean() == pytest.approx(
        np.mean(chances.argmax(1) == labels), abs=0.15
    )
