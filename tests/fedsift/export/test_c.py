"""The C file gives what `predict` does. test_export.py has each kind of classifier."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsift
from benchmarks.firmware.running import STRICT, on_board, on_host
from fedsift.data.reading.memory import read_memory
from fedsift.export.to_c.packing import Packed
from fedsift.models import bank
from fedsift.storage.models import open_model
from tests.support import machines, trial
from tests.support.data import waves, write_images, write_signals
from tests.support.runs import TINY, cli, run
from tests.support.sheets import ward, wards


def export(capsys, folder, *options):
    status, out, err = cli(capsys, "export", folder, "model.c", *options)
    assert status == 0, err
    return out


def sizes(text):
    """The flash and the RAM that were printed, in bytes."""
    found = re.findall(r"([\d.]+) (k?)B of", text)
    return [float(number) * (1000 if unit else 1) for number, unit in found]


def windows(n=300):
    """So noisy that many are close calls."""
    rng, labels = np.random.default_rng(9), np.arange(n) % 3
    return {"acc": waves(rng, labels, noise=1.2), "gyro": waves(rng, labels, channels=2, noise=2)}


@pytest.fixture(scope="module")
def whole_width(tmp_path_factory):
    """A model with embeddings of the real width, whose covariances must be cut."""
    root = tmp_path_factory.mktemp("c")
    bank.bank_for.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSIFT_CACHE", str(root / "cache"))
        data = write_signals(root / "data", 2, n=90)
        return run(data, rounds=0, out=root / "out").out / "sites/s0/model"


@given(st.integers(0, 2**32), st.integers(3, 16))
@settings(max_examples=30)
def test_packing_is_within_half_a_step_at_any_scale_and_keeps_a_kernels_sum(seed, bits):
    rng = np.random.default_rng(seed)
    matrix = (
        rng.normal(size=(9, 5)) * 10 ** rng.uniform(-4, 4, (9, 1)) * 10 ** rng.uniform(-2, 2, 5)
    )
    packed = Packed.of(matrix, bits)
    assert np.abs(packed.codes).max() < 2 ** (bits - 1)
    steps = Packed(np.ones_like(packed.codes), packed.row_scales, packed.column_scales, bits).values
    assert (np.abs(packed.values - matrix) <= 0.51 * steps).all()
    level = Packed.of(matrix - matrix.mean(axis=1, keepdims=True), bits, keeps_sums=True)
    assert not level.codes.sum(axis=1).any() and np.abs(level.codes).max() < 2 ** (bits - 1)


def test_a_model_is_cut_to_its_size_and_the_cost_is_told(capsys, whole_width):
    new = windows()
    np.savez("new.npz", **new)
    expected = fedsift.load(whole_width).predict(new).probabilities.argmax(axis=1)
    for options, limit, least in ([], 100_000, 0.99), (["--size", "45kB"], 45_000, 0.8):
        told = export(capsys, whole_width, "--data", "new.npz", *options)
        same = np.mean(on_host(Path("model.c"), [*new.values()], 3)[0].argmax(axis=1) == expected)
        flash, ram = sizes(told)
        assert flash <= limit and ram < 32_000 and same >= least
        assert float(re.search(r"([\d.]+) % get the same", told)[1]) == pytest.approx(
            100 * same, abs=1
        )
    assert "malloc" not in Path("model.c").read_text()
    for size, cause in ("5kB", "at the least"), ("small", "such as 64kB"):
        status, _, err = cli(capsys, "export", whole_width, "other.c", "--size", size)
        assert status == 2 and cause in err and not Path("other.c").exists()


@pytest.mark.skipif(
    not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")),
    reason="needs a compiler and an emulator for Arm",
)
def test_it_runs_on_a_cortex_m4_within_the_memory_that_was_printed(capsys, whole_width):
    flash, ram = sizes(export(capsys, whole_width))
    inputs = [*windows(6).values()]
    board = on_board(Path("model.c"), inputs)
    assert board.classes.tolist() == on_host(Path("model.c"), inputs, 3)[0].argmax(axis=1).tolist()
    assert 0.9 * flash < board.flash <= flash and 0.9 * ram < board.ram <= ram


@pytest.mark.parametrize("task", ["regression", "survival", "anomaly"])
def test_the_other_tasks_in_c_and_in_onnx(capsys, task):
    import onnxruntime

    if task == "anomaly":
        data, new = machines.fleet(2), machines.readings(0, 60, seed=1)
        folder = fedsift.run(data, task=task, missing="flow:-1").out / "sites/m0/model"
        new.loc[:9, "current"] += 6
        column = "flow"
    else:
        folder = trial.study(trial.sites(2), task, missing="pulse:-1").out / "sites/s0/model"
        new, column = trial.site(9, 60)[trial.INPUTS], "pulse"
    model = open_model(folder)
    rows = read_memory(new, model.reading, model.expected()).columns["table"]
    rows = rows.aligned(model.shapes["table"]).values.copy()
    rows[20:30, model.shapes["table"].channels.index(column)] = -1
    new.loc[20:29, column] = np.nan
    expected = fedsift.load(folder).predict(new)
    numbers = np.transpose([*expected.estimates.values()])

    export(capsys, folder)
    in_c, flags = on_host(Path("model.c"), [rows], numbers.shape[1])
    assert in_c == pytest.approx(numbers, abs=0.01) and (flags == expected.unfamiliar).all()
    assert ("FEDSIFT_HAZARDS" in Path("model.h").read_text()) == (task == "survival")
    assert cli(capsys, "export", folder, "model.onnx")[0] == 0
    *in_onnx, flags = onnxruntime.InferenceSession("model.onnx").run(
        [*expected.estimates, "unfamiliar"], {"table": rows}
    )
    assert np.transpose(in_onnx) == pytest.approx(numbers, abs=0.01)
    assert (flags == expected.unfamiliar).all()


def test_names_stay_text_in_the_header(capsys):
    names = ['*/ "é" \\', "a??/b %s\n#error"]
    table = ward(0, 100).assign(label=np.resize(names, 100))
    folder = run(wards(a=table), rounds=0).out / "sites/a/model"
    export(capsys, folder)
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model.h"\n'
        "int main(void) { const char *names[] = FEDSIFT_CLASS_NAMES;"
        " const float *nothing[] = {0}; float p[FEDSIFT_CLASSES];"
        ' printf("%s|%s|%d", names[0], names[1], fedsift_predict(nothing, p)); return 0; }\n'
    )
    subprocess.run(["cc", *STRICT, "main.c", "model.c", "-lm", "-o", "main"], check=True)
    printed = subprocess.run(["./main"], capture_output=True, check=True).stdout.decode()
    assert printed == "|".join([*fedsift.load(folder).classes, "1"])
    assert "#include" in cli(capsys, "export", folder, 'a"b.c')[2]


def test_images_are_refused_with_the_reason(capsys):
    data = write_images(Path("images"), {"a": [0, 1]})
    folder = run(data, rounds=0, embedder=TINY).out / "sites/a/model"
    status, _, err = cli(capsys, "export", folder, "model.c")
    assert status == 2 and "pretrained embedder" in err and not Path("model.h").exists()
