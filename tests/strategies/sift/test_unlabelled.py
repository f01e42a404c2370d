"""Samples and sites without labels, judges, the shared model, and `fedsift adapt`."""

import shutil
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsift
from fedsift.config.settings import Settings
from fedsift.data.federation import open_federation
from fedsift.errors import UserError
from fedsift.storage.models import open_model
from tests.support.data import CLASSES, picture, write_images, write_signals, write_site
from tests.support.runs import TINY, cli, run

SPLIT = np.array(["train"] * 90 + ["test"] * 60)


def table(seed, n=150):
    """Each site's classes lie a good way from where other sites have them."""
    rng, labels = np.random.default_rng(seed), np.arange(n) % 3
    centres = 3 * np.eye(3) + 0.75 * rng.choice([-1, 1], 3) + 0.3 * rng.normal(size=(3, 3))
    return {
        "lab": centres[labels] + 0.6 * rng.normal(size=(n, 3)),
        "label": np.array(CLASSES)[labels],
    }


def write_tables(root, sites=9):
    root.mkdir()
    for index in range(sites):
        np.savez(root / f"s{index}.npz", split=SPLIT, **table(index))
    return root


def sites_of(data, **settings):
    sites, problems = open_federation(Settings(data=str(data), **settings)).check()
    assert not [problem for problem in problems if problem.fatal]
    return sites


def test_every_site_form_can_hold_unlabelled_samples_or_none_with_a_label(tmp_path):
    def counts(name, **settings):
        found = sites_of(tmp_path / name, **settings).values()
        return [(len(s.train_rows) + len(s.test_rows), len(s.unlabelled_rows)) for s in found]

    write_site(
        tmp_path / "npz/a.npz", 0, label=np.where(np.arange(45) < 20, np.arange(45) % 2, np.nan)
    )
    write_site(tmp_path / "npz/b.npz", 1, label=None)
    assert counts("npz") == [(20, 25), (0, 45)]

    images = write_images(tmp_path / "images", {"a": [0, 1], "b": [0, 1]})
    (images / "c").mkdir()
    for index, site in enumerate("acc"):
        picture(np.random.default_rng(index), 2).save(images / site / f"loose-{index}.png")
    assert counts("images") == [(16, 1), (16, 0), (0, 2)]

    rows = pd.DataFrame({"label": ["x"] * 10 + [""] * 20 + ["y"] * 10, "acc_x": np.arange(40.0)})
    for form, file in (("listing", "samples.csv"), ("recordings", "day.csv")):
        for site, frame in (("a", rows), ("b", rows.drop(columns="label").assign(acc_y=1))):
            (tmp_path / form / site).mkdir(parents=True)
            frame.assign(acc_y=2).to_csv(tmp_path / form / site / file, index=False)
    assert counts("listing") == [(20, 20), (0, 40)]
    assert counts("listing", multi_label=True) == [(40, 0), (0, 40)]
    assert counts("recordings", window=5, stride=5) == [(4, 4), (0, 8)]


def test_no_unlabelled_sample_is_a_test_sample_or_shares_a_patient_with_one(tmp_path):
    label, group = np.where(np.arange(45) % 3, "", "rest"), np.arange(45) // 3
    write_site(tmp_path / "data/a.npz", 0, label=label, group=group)
    write_site(tmp_path / "data/b.npz", 1, label=label, split=["train"] * 30 + ["test"] * 15)
    first, second = sites_of(tmp_path / "data", accept="labels").values()
    tested = {first.groups[row] for row in first.test_rows}
    assert len(tested) == 3 and not tested & {first.groups[row] for row in first.unlabelled_rows}
    assert (len(second.test_rows), len(second.unlabelled_rows)) == (5, 20)


def test_experiments_hide_labels_and_keep_the_samples(signals):
    sites = sites_of(signals, labels_per_class=2, keep_unlabelled=True, unlabelled_sites="S1, *3")
    assert [len(site.train_rows) for site in sites.values()] == [6, 0, 6, 0]
    assert [len(site.unlabelled_rows) for site in sites.values()] == [30, 36, 30, 36]
    assert {len(site.test_rows) for site in sites.values()} == {9}
    with pytest.raises(UserError, match="names 's9', which is no site"):
        sites_of(signals, unlabelled_sites="s9")


def test_unlabelled_samples_help_a_site_without_labels_and_it_pulls_no_other_down(tmp_path):
    data = write_tables(tmp_path / "data")
    done = run(data, rounds=0, unlabelled_sites="s0, s1, s2")
    for name in ("s0", "s1", "s2"):
        arrays = dict(np.load(data / f"{name}.npz"))
        np.savez(data / f"{name}.npz", **{key: array[90:] for key, array in arrays.items()})
    judged = run(data, rounds=0)
    ours, theirs = (list(each.summary["sites"].values()) for each in (done, judged))
    gains = [a["accuracy"] - b["accuracy"] for a, b in zip(ours, theirs, strict=True)]
    assert done.state.hyperparameters["em_schedule"] > 0 and np.mean(gains[:3]) > 0.01
    assert not any(gains[3:])
    assert [(site["n_train"], site["alone_accuracy"]) for site in ours[:3]] == [(0, None)] * 3
    assert "At the 3 without labels it is" in (done.out / "report.html").read_text()
    assert "judges the shared model" in judged.summary["notes"][0]["note"]


def test_an_unlabelled_site_is_placed_in_its_group_and_gets_a_model(tmp_path):
    data = write_signals(tmp_path / "data", 6, odd={"turned": True})
    write_site(data / "x.npz", 7, label=None, turned=True, gyro=None)
    write_site(data / "y.npz", 8, label=None, gyro=None)
    done = run(data, rounds=1)
    assert done.summary["groups"]["acc"] == [["s0", "s2", "s4", "y"], ["s1", "s3", "s5", "x"]]
    assert fedsift.load(done.out / "sites/x/model").predict(data / "x.npz").labels == CLASSES * 15
    assert not done.state.members["x"].contributions["acc"].signature and not done.troubles


@pytest.mark.parametrize(
    "strategy", ["fedavg", "mfedmc", "pacfl", "harmony", "ifca", "ditto", "local"]
)
def test_other_strategies_leave_unlabelled_samples_out_with_a_note(signals, strategy):
    settings = {"strategy": strategy, "encoder": "mlp", "labels_per_class": 5}
    before = run(signals, **settings)
    write_site(signals / "x.npz", 7, label=None)
    write_site(signals / "y.npz", 8, split=["test"] * 45)
    done = run(signals, keep_unlabelled=True, **settings)
    assert not done.troubles
    assert [note["site"] for note in done.summary["notes"]] == ["s0", "s1", "s2", "s3", "x", "y"]
    assert "45 unlabelled samples are left out" in done.summary["notes"][4]["note"]
    assert done.summary["sites"]["y"]["accuracy"] > 0.5 * (
        strategy not in ("local", "mfedmc", "ifca")
    )
    if strategy != "mfedmc":  # which counts its share of the sites
        models = (open_model(each.out / "sites/s0/model") for each in (before, done))
        np.testing.assert_equal(*(model.origin.weights for model in models))


def test_a_federation_with_no_label_at_all_is_refused(tmp_path, capsys):
    data = write_signals(tmp_path / "data", 2, label=None)
    assert "no site has labels" in cli(capsys, "check", data)[1]
    status, _, err = cli(capsys, "run", "--data", data / "s0.npz")
    assert status == 2 and "no site has labels" in err


def test_changed_unlabelled_samples_are_refused_on_resume(signals):
    write_site(signals / "x.npz", 7, label=None)
    run(signals, out="out", rounds=0)
    write_site(signals / "x.npz", 8, label=None)
    with pytest.raises(UserError, match="site 'x' has changed"):
        run(signals, out="out", rounds=1, resume=True)


def test_adapt_fits_the_shared_model_to_a_new_site_offline(tmp_path, capsys, monkeypatch):
    shutil.move(run(write_tables(tmp_path / "data"), rounds=0).out / "model", "shared")
    monkeypatch.setattr(socket, "socket", None)
    accuracy = {"shared": [], "none": [], "few": [], "units": []}
    for seed in range(20, 26):
        new, fresh = table(seed), table(seed, 600)
        few = np.where(np.arange(150) < 9, new["label"], "")
        given = {
            "none": {"lab": new["lab"]},
            "few": new | {"label": few},
            "units": {"lab": 1e3 * new["lab"]},
        }
        for name, arrays in given.items():
            np.savez("new.npz", **arrays)
            status, out, _ = cli(capsys, "adapt", "shared", "new.npz", "--out", f"{name}-{seed}")
            assert status == 0 and ("other units" in out) == (name == "units")
        for name, scores in accuracy.items():
            model = fedsift.load(name if name == "shared" else f"{name}-{seed}")
            found = model.predict({"lab": fresh["lab"] * (1e3 if name == "units" else 1)})
            scores.append(np.mean(found.labels == fresh["label"]))
    shared, *adapted = map(np.mean, accuracy.values())
    assert min(adapted) > shared + 0.02 > 0.8


def test_adapt_scores_test_samples_and_does_not_learn_from_them(tmp_path, capsys):
    model = run(write_tables(tmp_path / "data", 3), rounds=0).out / "sites/s0/model"
    new = table(20)
    for name, label in (
        ("right", new["label"]),
        ("wrong", np.where(SPLIT == "test", "run", new["label"])),
    ):
        np.savez(f"{name}.npz", split=SPLIT, **new | {"label": label})
        assert (
            "Accuracy on 60 test samples"
            in cli(capsys, "adapt", model, f"{name}.npz", "--out", name)[1]
        )
    assert Path("right/model.json").read_text() == Path("wrong/model.json").read_text()


def test_adapting_a_sites_model_keeps_what_only_that_site_knew(tmp_path, capsys):
    data = write_signals(tmp_path / "data", 2, classes=(0, 1))
    write_site(data / "s0.npz", 0)
    write_site(Path("bare.npz"), 9, label=None)
    model = run(data, rounds=0).out / "sites/s0/model"
    assert cli(capsys, "adapt", model, "bare.npz", "--out", "new")[0] == 0
    assert fedsift.load("new").predict("bare.npz").labels == CLASSES * 15


def test_adapt_names_what_it_cannot_do_and_overwrites_nothing(signals, capsys):
    write_site(Path("bare.npz"), 9, label=None)
    write_site(Path("odd.npz"), 9, label=np.array(["Walk"] * 45))
    model = run(signals, strategy="fedavg", encoder="head").out / "model"
    for data, out, message in (
        ("bare.npz", "new", "Label some of"),
        ("odd.npz", "new", "differ only in case"),
        (signals / "s0.npz", model, "is not empty"),
    ):
        status, _, err = cli(capsys, "adapt", model, data, "--out", out)
        assert status == 2 and message in err
    assert "only its fusion" in cli(capsys, "adapt", model, signals / "s0.npz", "--out", "new")[1]
    assert fedsift.load("new").predict("bare.npz").labels == CLASSES * 15


def test_the_shared_model_knows_every_class_and_is_left_out_where_there_is_none(tmp_path, signals):
    data = write_images(tmp_path / "images")
    found = fedsift.load(run(data, embedder=TINY).out / "model").predict(data / "b")
    assert found.labels == ["blue"] * 8 + ["green"] * 8
    for strategy in ("local", "fedbn"):
        assert not (run(signals, strategy=strategy, rounds=0).out / "model").exists()
