"""One ONNX file gives what `predict` does, and so does one C file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsift
from benchmarks.firmware.running import on_host
from fedsift.data.reading.sites import read_site
from fedsift.storage.models import open_model, save_model
from tests.support.data import picture, waves, write_images, write_signals, write_site
from tests.support.runs import ROOT, TINY, cli, run
from tests.support.sheets import save, ward, wards

pytestmark = pytest.mark.usefixtures("narrow")
SEVERAL = {"label": np.random.default_rng(0).random((45, 3)) < 0.5}
PARTIAL = {"classes_per_site": 2, "prior": "uniform"}
HEAD = {"strategy": "fedavg", "encoder": "head"}
CASES = {
    "sift": ({"rounds": 0}, {}),
    "sift, some classes": ({"rounds": 0} | PARTIAL, {}),
    "sift, several labels": ({"rounds": 0}, SEVERAL),
    "noise": ({"rounds": 0, "epsilon": 500} | PARTIAL, {}),
    "head": (HEAD, {}),
    "weighted": (HEAD | {"fusion": "weighted"} | PARTIAL, {}),
    "weighted, several labels": (HEAD | {"fusion": "weighted"}, SEVERAL),
    "forest": (HEAD | {"strategy": "mfedmc"}, {}),
    "forest, several labels": (HEAD | {"strategy": "mfedmc"}, SEVERAL),
    "batch norm": ({"strategy": "fedbn"}, {}),
    "lstm": ({"strategy": "mmfed", "encoder": "lstm"}, {}),
}


def exported(capsys, folder):
    import onnxruntime

    status, _, err = cli(capsys, "export", folder, "model.onnx")
    assert status == 0, err
    return onnxruntime.InferenceSession("model.onnx")


def agrees(session, folder, given):
    expected = fedsift.load(folder).predict(given)
    probabilities, unfamiliar, where = session.run(None, given)
    assert probabilities == pytest.approx(expected.probabilities, abs=1e-3)
    assert unfamiliar.tolist() == expected.unfamiliar.tolist()
    assert where.T.tolist() == [each.tolist() for each in expected.unfamiliar_in.values()]


def agrees_in_c(capsys, folder, given, is_network=False):
    status, _, err = cli(capsys, "export", folder, "model.c", "--size", "10MB")
    assert status == 2 * is_network and ("trained network" in err) == is_network, err
    if is_network:
        return
    model = fedsift.load(folder)
    for absent in (None, *model.modalities[2:]):
        if absent:
            given = {name: values[3:] for name, values in given.items()}
        expected = model.predict({name: given[name] for name in given if name != absent})
        inputs = [None if name == absent else given[name] for name in model.modalities]
        probabilities, unfamiliar = on_host(Path("model.c"), inputs, len(model.classes))
        assert probabilities == pytest.approx(expected.probabilities, abs=0.01)
        assert unfamiliar.tolist() == expected.unfamiliar.tolist()


def with_faults():
    """A missing modality, a dead channel, gaps at either end and within, and other units."""
    write_site(Path("new.npz"), 9, lab=np.random.default_rng(9).normal(size=(45, 4)).astype("f4"))
    given = {name: array for name, array in np.load("new.npz").items() if name != "label"}
    acc = given["acc"]
    acc[:3] = given["gyro"][2:6] = given["lab"][6:9] = given["lab"][9:12, 1] = np.nan
    acc[7, :, 1] = acc[8, :4] = acc[9, -3:] = acc[10, 5:20:2, 0] = acc[11, 1:] = np.nan
    acc[12:14] *= 9.81
    acc[14] *= 1000
    return given


@pytest.mark.parametrize(("settings", "arrays"), CASES.values(), ids=CASES)
def test_signals_and_tables_with_faults(capsys, settings, arrays):
    lab = np.random.default_rng(0).normal(np.arange(45)[:, None] % 3, 1, (45, 4))
    data = write_signals(Path("data"), 2, lab=lab, **arrays)
    folder = run(data, **{"rounds": 1} | settings).out / "sites/s0/model"
    session = exported(capsys, folder)
    agrees(session, folder, with_faults())
    agrees_in_c(capsys, folder, with_faults(), settings.get("strategy") in ("fedbn", "mmfed"))
    assert [each.name for each in session.get_inputs()] == ["acc", "gyro", "lab"]
    about = session.get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == fedsift.load(folder).classes
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


def test_the_known_faults_of_a_stored_detector_are_flagged_too(capsys, two_sites):
    folder, given = run(two_sites, rounds=0).out / "sites/s0/model", with_faults()
    given = {name: given[name][15:] for name in ("acc", "gyro")}
    before, model = fedsift.load(folder).predict(given).unfamiliar, open_model(folder)
    gaussian = model.detectors["acc"].gaussian
    with_fault = gaussian.but(
        means=np.r_[gaussian.means, gaussian.means[:1]],
        variances=np.r_[gaussian.variances, 2 * gaussian.variances[:1]],
        known=np.r_[gaussian.known, False],
    )
    model.detectors["acc"] = model.detectors["acc"].but(gaussian=with_fault, faults=1)
    save_model(model, folder)
    assert fedsift.load(folder).predict(given).unfamiliar[::3].all() and not before[::3].all()
    agrees(exported(capsys, folder), folder, given)
    agrees_in_c(capsys, folder, given)


def test_categories_missing_codes_and_the_shared_model(capsys):
    jobs = np.resize(["farmer", "driver", "clerk"], 60)
    out = run(wards(a=ward(0, job=jobs), b=ward(1, job=jobs)), rounds=0, missing="-1,lactate:0").out
    for folder in (out / "model", out / "sites/a/model"):
        session, model = exported(capsys, folder), open_model(folder)
        table = read_site(Path("wards/b"), model.reading, model.expected()).columns["table"]
        inputs = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
        assert inputs["table"]["channels"] == table.channels
        table.values[:5, -1] = -1
        table.values[3:9, -2] = 0
        agrees(session, folder, {"table": table.values})
        gaps = table.values.copy()
        gaps[:5, -1] = gaps[3:9, -2] = np.nan
        coded, plain = (session.run(None, {"table": each})[0] for each in (table.values, gaps))
        assert coded.tolist() == plain.tolist()
        agrees_in_c(capsys, folder, {"table": table.values})


@pytest.mark.parametrize("strategy", ["sift", "fedavg"])
def test_signals_of_any_length(capsys, strategy):
    rng = np.random.default_rng(0)
    for site in "ab":
        rows = [{"ecg": f"{row}.npy", "label": row % 2} for row in range(20)]
        save(f"data/{site}/samples.csv", rows)
        for row in range(20):
            np.save(f"data/{site}/{row}.npy", waves(rng, [row % 2], 2, 40 + row)[0])
    folder = run("data", strategy=strategy, rounds=1).out / "sites/a/model"
    session = exported(capsys, folder)
    for length in (5, 49, 200):
        agrees(session, folder, {"ecg": waves(rng, [0, 1], 2, length)})


@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "fedavg", "encoder": "resnet9", "image_size": 16}], ids=str
)
def test_images_of_any_size(capsys, settings):
    wide = TINY if settings else "tests.support.models:wide"
    data = write_images(Path("images"), {"a": [0, 1, 2]})
    folder = (
        run(data, rounds=1, embedder=wide, precision="float32", **settings).out / "sites/a/model"
    )
    session, rng = exported(capsys, folder), np.random.default_rng(3)
    for side in (9, 50):
        images = np.array([picture(rng, at % 3, side) for at in range(6)], "f4")
        expected = fedsift.load(folder).predict(images).probabilities
        assert session.run(None, {"image": images})[0] == pytest.approx(expected, abs=0.02)


def test_what_cannot_be_exported_is_refused_by_name(capsys, signals, tmp_path):
    from tests.support import pretrained

    notes = pd.DataFrame({"notes": ["a b", "c d"] * 10, "label": ["x", "y"] * 10})
    embedder = pretrained.bert(tmp_path / "bert")
    out = run(wards(a=notes), rounds=0, text_embedder=str(embedder)).out
    status, _, err = cli(capsys, "export", out / "model", "model.onnx")
    assert status == 2 and "'notes' is text" in err
    out = run(signals, rounds=0, strategy="fedavg", encoder="tests.support.models:branching").out
    status, _, err = cli(capsys, "export", out / "model", "model.onnx")
    assert (
        status == 2 and "branching, cannot be exported" in err and not Path("model.onnx").exists()
    )
    assert "End it in .onnx" in cli(capsys, "export", out / "model", out / "model/model.json")[2]
