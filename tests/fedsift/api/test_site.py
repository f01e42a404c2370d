"""`fedsift.Site`, and learning a class that a model lacks. docs/fleet.md's test has `sync`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsift
from fedsift.data.reading.memory import read_memory
from fedsift.deploy.process import free_port
from fedsift.inference.asking import NEIGHBOURS, with_lent_labels
from fedsift.inference.predictor import reading_of
from fedsift.storage.models import open_model
from tests.support import machines
from tests.support.data import CLASSES, waves, write_signals
from tests.support.runs import cli, run
from tests.support.sheets import save, ward, wards

pytestmark = pytest.mark.usefixtures("narrow")


@pytest.fixture
def bundle(capsys):
    cli(capsys, "provision", "keys", "--host", "127.0.0.1", "--port", free_port(), "--site", "a")
    return Path("keys/sites/a")


@pytest.fixture
def two_classes():
    """A shared model that has never seen anyone walk."""
    return run(write_signals(Path("data"), 2, classes=(0, 1)), rounds=1).out / "model"


def movements(kinds, seed=5):
    rng = np.random.default_rng(seed)
    return {"acc": waves(rng, kinds), "gyro": waves(rng, kinds, channels=2, noise=1.5)}


def accuracy(model):
    kinds = np.arange(150) % 3
    return np.mean(model.predict(movements(kinds, 6)).labels == np.array(CLASSES)[kinds])


def test_a_site_fits_with_no_link_and_its_samples_outlive_the_program(bundle):
    site, kinds = fedsift.Site(bundle), np.arange(30) % 3
    for call, cause in (site.fit, "no samples"), (lambda: site.predict({}), "no model yet"):
        with pytest.raises(fedsift.UserError, match=cause):
            call()
    assert site.add(movements(kinds), np.array(CLASSES)[kinds]) == [*range(30)]
    assert site.add({"acc": movements([0, 0], 7)["acc"]}, label="rest") == [30, 31]

    again = fedsift.Site(bundle)
    again.fit()
    assert len(again) == 32 and accuracy(again) > 0.95 and accuracy(site) > 0.95
    assert np.isnan(again.samples([31])["gyro"]).all()
    assert site.sync(wait=0.5) is False and accuracy(site) > 0.95


def test_it_asks_about_what_is_new_and_learns_that_class(capsys, bundle, two_classes):
    site, kinds = fedsift.Site(bundle, model=two_classes), np.r_[np.arange(190) % 2, [2] * 10]
    site.add(movements(kinds))
    asked = site.to_label(8)
    assert len(set(asked)) == 8 and np.sum(kinds[asked] == 2) >= 2  # at random, 0.4 would be
    site.label(asked, np.array(CLASSES)[kinds[asked]])
    assert accuracy(site) < 0.7
    site.fit()
    assert site.classes == CLASSES and accuracy(site) > 0.9
    assert not set(site.to_label(200)) & set(asked)
    assert cli(capsys, "rollback", site.store)[0] == 0 and site.classes == CLASSES[:2]


def test_a_label_is_lent_to_its_neighbours_only_if_the_model_contradicts_one(two_classes):
    model, kinds = open_model(two_classes), np.arange(60) % 2
    unlabelled = read_memory(movements(kinds), reading_of(model), model.expected())

    def lent(first, second):
        labels = [(CLASSES[first],), (CLASSES[second],), *[()] * 58]
        return with_lent_labels(model, replace(unlabelled, labels=labels))

    assert lent(0, 1) is None
    swapped = lent(1, 0)
    assert len(swapped.train_rows) == 2 * NEIGHBOURS
    assert all(swapped.labels[row] == (CLASSES[1 - kinds[row]],) for row in swapped.train_rows)


def test_what_does_not_fit_is_refused_and_not_kept(bundle, two_classes):
    site = fedsift.Site(bundle, model=two_classes)
    assert site.add({name: values[0] for name, values in movements([0]).items()}, "rest") == [0]
    for data, labels, cause in [
        ({"acc": np.zeros((2, 32, 5))}, None, "has the shape"),
        (movements([0, 1]), ["rest"], "1 labels for 2 samples"),
        ({"acc": np.full((1, 32, 3), np.inf)}, None, "infinity"),
    ]:
        with pytest.raises(fedsift.UserError, match=cause):
            site.add(data, labels)
    with pytest.raises(fedsift.UserError, match="no sample 4"):
        site.label([4], "rest")
    assert len(site) == 1


def test_a_crash_while_merging_doubles_no_sample(bundle):
    site = fedsift.Site(bundle)
    site.add(movements([0, 1]))
    (part,) = (site.store / "samples-added").iterdir()
    content = part.read_bytes()
    site.samples([0])
    part.write_bytes(content)
    assert site.add(movements([2])) == [2] and len(site.samples(range(3))["acc"]) == len(site) == 3


def test_rows_of_a_table_and_anomalies(bundle):
    site, rows = fedsift.Site(bundle), machines.readings(0, 200)
    site.add(rows[:150])
    site.fit(task="anomaly")
    site.add(rows[150:].to_dict("records"))
    site.add(rows.iloc[0].to_dict() | {"flow": 99}, label="fault")
    site.fit()
    assert len(site) == 201 and site.predict(site.samples([200])).channels == ["flow"]
    assert site.predict(machines.readings(0, 200, seed=1)).labels.count("normal") > 190


def test_adapt_learns_a_class_from_its_samples_alone(capsys, two_classes):
    np.savez("walks.npz", **movements([2] * 8), label=["walk"] * 8)
    arguments = "adapt", two_classes, "walks.npz", "--prior", "uniform", "--out"
    assert "'walk' is a new class, learned from 8" in cli(capsys, *arguments, "new")[1]
    assert accuracy(fedsift.load("new")) > 0.9
    np.savez("walks.npz", **movements([1] * 8), label=["Run"] * 8)
    status, _, err = cli(capsys, *arguments, "other")
    assert status == 2 and "one spelling" in err


def test_a_table_learns_one_too_and_a_model_without_sums_cannot(capsys):
    data, new = wards(a=ward(0, 200), b=ward(1, 200)), ward(2, 60)
    giants = new[:20].assign(weight=np.linspace(190, 210, 20), label="giant")
    save("new.csv", pd.concat([new[20:], giants]))
    assert cli(capsys, "adapt", run(data).out / "model", "new.csv", "--out", "new")[0] == 0
    labels = fedsift.load("new").predict(pd.concat([giants, ward(3, 50)])).labels
    assert labels.count("giant") == labels[:20].count("giant") == 20
    folder = run(data, strategy="fedavg", rounds=1).out / "model"
    assert "only one from sift's sums" in cli(capsys, "adapt", folder, "new.csv", "--out", "no")[2]
