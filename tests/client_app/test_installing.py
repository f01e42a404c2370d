"""A visit installs no model that is clearly worse, and the one before it can be had back."""

from pathlib import Path

import numpy as np
import pytest

import fedsift
from fedsift.common import files
from fedsift.data.reading.held import read_held
from fedsift.inference.comparing import why_worse
from fedsift.storage.models import open_model
from strategies.sift.estimators.learner import SiftLearner
from tests.support import trial
from tests.support.data import write_signals, write_site
from tests.support.runs import cli
from tests.support.visits import Fleet

pytestmark = pytest.mark.usefixtures("narrow")


@pytest.fixture
def fleet():
    fleet = Fleet(write_signals(Path("data"), 3, n=90))
    fleet.visit("s0", "s1")
    return fleet


def digest(fleet, folder="model"):
    return open_model(fleet.store("s0") / folder).digest


def accuracy(fleet):
    write_site(Path("new.npz"), 9)
    return np.mean(fleet.model("s0").predict("new.npz").labels == np.load("new.npz")["label"])


def spoil(monkeypatch):
    """Every model that takes from other sites now answers with its least likely class."""
    fuse = SiftLearner.fuse

    def backwards(learner, fit):
        fusion = fuse(learner, fit)
        return fusion.but(temperature=-1.0) if learner._received else fusion

    monkeypatch.setattr(SiftLearner, "fuse", backwards)


def test_a_model_that_is_clearly_worse_is_not_installed(capsys, fleet, monkeypatch):
    first, scored = digest(fleet), files.read_json(fleet.store("s0") / "results.json")
    with monkeypatch.context() as patch:
        spoil(patch)
        fleet.visit("s0")
        assert len(fleet.visit("s0")) == 2  # it is not fetched again
    assert digest(fleet) == first and accuracy(fleet) > 0.9
    assert files.read_json(fleet.store("s0") / "results.json")["accuracy"] == scored["accuracy"]
    assert "gets 0.0 % of 18 samples right" in cli(capsys, "status", fleet.store("s0"))[1]
    fleet.visit("s2", "s0")
    assert digest(fleet) != first == digest(fleet, "previous/model")


def test_a_rollback_holds_over_the_next_visit_and_can_be_undone(capsys, fleet):
    status, _, err = cli(capsys, "rollback", fleet.store("s0"))
    assert status == 2 and "no earlier model" in err
    first, card = digest(fleet), (fleet.store("s0") / "model/model-card.md").read_text()
    fleet.visit("s0")
    second = digest(fleet)
    assert cli(capsys, "rollback", fleet.store("s0"))[0] == 0 and digest(fleet) == first != second
    assert (fleet.store("s0") / "model/model-card.md").read_text() == card
    fleet.visit("s0")
    assert digest(fleet) == first
    assert cli(capsys, "rollback", fleet.store("s0"))[0] == 0 and digest(fleet) == second


@pytest.mark.parametrize("is_worse", [False, True])
def test_no_model_of_an_erased_site_stays(fleet, monkeypatch, is_worse):
    fleet.visit("s2", "s0")
    with_erased = digest(fleet)
    fleet.erase("s1")
    if is_worse:
        spoil(monkeypatch)
    fleet.visit("s0")
    assert digest(fleet) != with_erased and accuracy(fleet) > 0.9
    assert not (fleet.store("s0") / "previous").exists()


def test_risks_that_say_nothing_are_worse_though_as_many_are_right():
    rows = trial.site(0, 4000, level=-2)[[*trial.INPUTS, "died"]]
    result = fedsift.run({"a": rows[:1500]}, label_column="died")
    good = open_model(result.out / "sites/a/model")
    flat = good.but(
        fusion=good.fusion.but(
            weights=0 * good.fusion.weights, local_weights=0 * good.fusion.weights
        )
    )
    samples = read_held("a", rows[1500:], good.reading)
    assert "log loss" in why_worse(flat, good, samples)
    assert why_worse(good, flat, samples) is None and why_worse(good, good, samples) is None
