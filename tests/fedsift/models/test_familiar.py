"""Samples that are unlike what a model learned from."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedsift
from tests.support.data import picture, waves, write_images, write_site
from tests.support.runs import TINY, cli, run
from tests.support.sheets import ward, wards


def upright(path, seed, n=45, **changes):
    """A site whose accelerometer feels gravity along x."""
    write_site(path, seed, n, **changes)
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"acc": arrays["acc"] + [4, 0, 0]})
    return {name: array for name, array in np.load(path).items() if name != "label"}


@pytest.fixture
def signals():
    for index in range(4):
        upright(Path(f"data/s{index}.npz"), index)
    return Path("data")


def fresh(n=90):
    return upright(Path("new.npz"), 9, n)


def spoiled(acc):
    noise = np.random.default_rng(0).normal(acc.mean(), 3 * acc.std(), acc.shape)
    return [9.81 * acc, 1000 * acc, acc / 1000, noise, acc[..., [1, 0, 2]] * [-1, 1, 1]]


@pytest.mark.parametrize(
    "settings",
    [
        {"rounds": 0},
        {"rounds": 0, "classes_per_site": 2, "prior": "uniform"},
        {"rounds": 0, "secure_sum": True},
        {"strategy": "fedavg"},
        {"strategy": "local"},
        {"strategy": "mmfed"},
        {"strategy": "fmcl", "encoder": "head", "classes_per_site": 2, "prior": "uniform"},
    ],
    ids=str,
)
def test_a_sites_model_names_the_modality_at_fault(signals, settings):
    model, new = (
        fedsift.load(run(signals, **{"rounds": 1} | settings).out / "sites/s0/model"),
        fresh(),
    )
    assert model.predict(new).unfamiliar.mean() <= 0.1
    lenient = "classes_per_site" in settings and "strategy" in settings
    for acc in spoiled(new["acc"])[: 2 if lenient else None]:
        found = model.predict(new | {"acc": acc})
        assert (
            found.unfamiliar_in["acc"].mean() >= 0.9 and found.unfamiliar_in["gyro"].mean() <= 0.1
        )
    assert not model.predict({"acc": new["acc"]}).unfamiliar_in["gyro"].any()


@pytest.mark.usefixtures("narrow")
@pytest.mark.parametrize("strategy", ["sift", "fedavg"])
def test_ordinary_samples_are_flagged_about_as_often_as_asked(strategy):
    def wearer(seed, n):
        rng, labels = np.random.default_rng(seed), np.arange(n) % 3
        vigour = np.exp(rng.normal(0, 0.15, (n, 1, 1)))
        acc, gyro = (vigour * waves(rng, labels, channels) for channels in (3, 2))
        return {"acc": acc, "gyro": gyro, "label": labels}

    data, new = {f"s{index}": wearer(index, 300) for index in range(2)}, wearer(9, 1000)
    for asked in (0.02, 0.1):
        result = fedsift.run(data, strategy=strategy, encoder="head", rounds=0, false_alarms=asked)
        flagged = [result.model(name).predict(new).unfamiliar.mean() for name in data]
        assert asked / 3 < np.mean(flagged) < 2.5 * asked


@pytest.mark.parametrize(("strategy", "caught"), [("sift", 5), ("fedavg", 2)])
def test_the_shared_model_and_an_unlabelled_site_can_tell_too(signals, strategy, caught):
    upright(signals / "s4.npz", 4, label=None)
    out, new = run(signals, strategy=strategy, rounds=1).out, fresh()
    for folder, faults in (("model", caught), ("sites/s4/model", 4)):
        model = fedsift.load(out / folder)
        assert model.predict(new).unfamiliar.mean() <= 0.1
        for acc in spoiled(new["acc"])[:faults]:
            assert model.predict(new | {"acc": acc}).unfamiliar.mean() >= 0.9


@pytest.mark.parametrize("settings", [{}, {"strategy": "fedavg"}, {"epsilon": 200}], ids=str)
def test_one_impossible_cell_is_flagged_and_a_rare_category_or_a_gap_is_not(settings):
    def table(seed):
        jobs = np.where(np.arange(300) % 75 < 2, "diver", "clerk")
        return ward(seed, 300, age=np.random.default_rng(seed).integers(40, 80, 300), job=jobs)

    out, new = run(wards(a=table(0), b=table(1)), **{"rounds": 0} | settings).out, table(2)
    for model in map(fedsift.load, (out / "model", out / "sites/a/model")):
        assert model.predict(new).unfamiliar.mean() <= 0.1
        assert model.predict(new.assign(age=np.nan)).unfamiliar.mean() <= 0.1
        assert model.predict(new.assign(age=670)).unfamiliar.all()
        assert model.predict(new.assign(weight=-9999)).unfamiliar.all()


@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "fedavg", "encoder": "resnet9", "image_size": 16}], ids=str
)
def test_a_black_frame_is_flagged(settings):
    data = write_images(Path("images"), {"a": [0, 1, 2], "b": [0, 1, 2]})
    model = fedsift.load(run(data, rounds=0, embedder=TINY, **settings).out / "sites/a/model")
    rng = np.random.default_rng(5)
    assert model.predict([picture(rng, at % 3) for at in range(30)]).unfamiliar.mean() <= 0.1
    assert model.predict(
        [Image.new("RGB", (24, 24), c) for c in ("black", "white")]
    ).unfamiliar.all()


def test_predict_counts_them_and_a_drifted_batch_is_mended_by_adapt(capsys, signals):
    folder = run(signals, rounds=0).out / "sites/s0/model"
    new = fresh(30)
    status, plain, err = cli(capsys, "predict", folder, "new.npz")
    assert status == 0 and " of 30 samples are unfamiliar" in err and "adapt" not in err
    assert plain.startswith("sample,prediction,rest,run,walk\n")
    write_site(Path("si.npz"), 9, n=30, acc=9.81 * new["acc"])
    status, out, err = cli(capsys, "predict", folder, "si.npz", "--flag")
    assert status == 0 and [row.split(",")[-1] for row in out.split()] == ["unfamiliar", *"1" * 30]
    assert "30 of 30 samples" in err and "30 in 'acc'" in err and "`fedsift adapt`" in err
    cli(capsys, "adapt", folder, "si.npz", "--out", "fitted")
    assert fedsift.load("fitted").predict("si.npz").unfamiliar.mean() <= 0.1
