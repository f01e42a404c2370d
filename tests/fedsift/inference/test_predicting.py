"""Predicting from memory and from a live stream gives what predicting from files does."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsift
from fedsift.errors import UserError
from tests.support.data import waves, write_images, write_signals
from tests.support.runs import TINY, cli, run
from tests.support.sheets import save, ward, wards

pytestmark = pytest.mark.usefixtures("narrow")


def recording(seed, label, rows=200, rate=50):
    values = waves(np.random.default_rng(seed), [label], 3, rows)[0].round(3)
    table = pd.DataFrame(values.astype("f8").round(3), columns=["acc_x", "acc_y", "acc_z"])
    return table.assign(time=(100 + np.arange(rows) / rate).round(3))


@pytest.fixture
def wearable():
    for site in range(2):
        for label in range(2):
            save(
                f"data/s{site}/{label}.csv",
                recording(2 * site + label, label, 600).assign(label=label),
            )
    return run("data", rounds=0, window=32).out / "sites/s0/model"


@pytest.fixture
def clinic():
    jobs = np.resize(["farmer", "driver", "clerk"], 60)
    return run(wards(a=ward(0, job=jobs), b=ward(1, job=jobs)), rounds=0).out / "sites/a/model"


def test_a_recording_as_a_frame_an_array_and_one_window(wearable):
    model, table = fedsift.load(wearable), recording(9, 1)
    expected = model.predict(save("new.csv", table)).probabilities
    array = table.iloc[:, :3].to_numpy()
    dated = table.iloc[:, ::-1].set_index(pd.to_datetime(table.time + 17e8, unit="s").rename(None))
    shuffled = table[["acc_z", "acc_x", "acc_y"]].rename(columns=str.upper)
    axes = table.iloc[:, :3].set_axis(list("xyz"), axis=1)
    for form in (table, dated.drop(columns="time"), shuffled, {"acc": axes}, array, {"acc": array}):
        assert model.predict(form).probabilities == pytest.approx(expected, abs=1e-5)
    assert model.predict(array).samples[:2] == ["0", "16"]
    for form in (array[:32], array[:32].tolist(), [array[:32]], pd.DataFrame(array[:32])):
        assert model.predict(form).probabilities == pytest.approx(expected[:1], abs=1e-5)
    for form, message in [
        (array[:20], "a window needs 32"),
        (array[:32].T, "seems transposed"),
        (array[0], "has the shape"),
        (table[:20], "no unbroken stretch"),
        ({"acc": [array[:32], array[:31]]}, "31 steps, not 32"),
        ({"acc": [["a"] * 3] * 32}, "must be numbers"),
        ({"gyro": array}, "no sample with any of: acc"),
        (None, "no sample with any of"),
        ([], "is empty"),
        (object(), "must be numbers"),
    ]:
        with pytest.raises(UserError, match=message):
            model.predict(form)


def test_a_model_of_arrays_takes_recordings_and_lists_with_gaps():
    data = write_signals(Path("data"), 2)
    model, arrays = fedsift.load(run(data, rounds=0).out / "model"), np.load(data / "s0.npz")
    acc, gyro = arrays["acc"][0], arrays["gyro"][0]
    both, one = (
        model.predict(each).probabilities[0] for each in ({"acc": acc, "gyro": gyro}, {"acc": acc})
    )
    table = pd.DataFrame(np.c_[acc, gyro], columns=["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y"])
    assert model.predict(table).probabilities[0] == pytest.approx(both, abs=1e-5)
    found = model.predict({"acc": [acc, acc], "gyro": [gyro, None]}).probabilities
    assert found == pytest.approx(np.array([both, one]), abs=1e-5)
    with pytest.raises(UserError, match="Give a dict"):
        model.predict(acc)
    with pytest.raises(UserError, match="'acc' has 2, 'gyro' has 1"):
        model.predict({"acc": [acc, acc], "gyro": gyro})


def test_a_table_as_a_frame_records_and_one_row(clinic):
    model, table = fedsift.load(clinic), pd.read_csv("wards/b/samples.csv")
    expected = model.predict("wards/b").probabilities
    typed = table.convert_dtypes().astype({"job": "category"}).rename(columns=str.title)
    for form in (table, typed, {"table": table}, table.to_dict("records"), table.to_dict("list")):
        assert model.predict(form).probabilities == pytest.approx(expected, abs=1e-6)
    for form in (table.iloc[3], table.iloc[3].to_dict(), {"table": table.iloc[3]}):
        assert model.predict(form).probabilities == pytest.approx(expected[3:4], abs=1e-6)
    assert model.predict(table[3:5]).samples == ["3", "4"]
    with pytest.raises(UserError, match="'heavy' in column 'weight'"):
        model.predict(table.astype({"weight": object}).assign(weight=["heavy", *table.weight[1:]]))


@pytest.fixture
def scanner():
    return run(write_images(Path("images")), rounds=0, embedder=TINY).out / "model"


def test_images_as_arrays_pil_images_and_bytes(scanner):
    model, paths = fedsift.load(scanner), [Path("images/a/red/0.png"), Path("images/b/blue/0.png")]
    expected = model.predict({"image": paths}).probabilities
    arrays = np.array([Image.open(path) for path in paths])
    for form in (
        arrays,
        arrays / 255,
        arrays.astype("f4"),
        [Image.open(path) for path in paths],
        [paths[0].read_bytes(), io.BytesIO(paths[1].read_bytes())],
        pd.DataFrame({"Image": [str(paths[0]), Image.open(paths[1])]}),
    ):
        assert model.predict(form).probabilities == pytest.approx(expected, abs=1e-6)
    for form in (arrays[0], Image.open(paths[0]), paths[0].read_bytes(), {"image": str(paths[0])}):
        assert model.predict(form).probabilities == pytest.approx(expected[:1], abs=1e-6)
    deep = (arrays[0, ..., 0] * 16.0).astype("u2")
    Image.fromarray(deep).save("deep.png")
    assert model.predict(deep).probabilities == pytest.approx(
        model.predict(["deep.png"]).probabilities
    )
    for form, message in [
        (arrays[0].T, "colours first"),
        ([7], "cannot be a int"),
        (b"x", "as an image"),
    ]:
        with pytest.raises(UserError, match=message):
            model.predict(form)


def test_an_unreadable_file_loses_only_itself(capsys, scanner):
    model, whole = (
        fedsift.load(scanner),
        cli(capsys, "predict", scanner, "images/a")[1].splitlines(),
    )
    Path("images/a/red/3.png").write_bytes(b"broken")
    status, out, err = cli(capsys, "predict", scanner, "images/a")
    assert status == 2 and "red/3.png: it cannot be read" in err
    assert [row.split(",")[:2] for row in out.splitlines()] == [
        row.split(",")[:2] for row in whole if "red/3.png" not in row
    ]
    names = ["red/3.png", "red/0.png", "gone.png", "gone.png", ""]
    listing = save("images/a/samples.csv", {"image": names, "id": list("vwxyz")})
    found = model.predict(listing, skip_unreadable=True)
    assert (found.samples, found.labels, len(found.skipped)) == (["w"], ["red"], 3)
    found = model.predict([b"x", "gone.png"], skip_unreadable=True)
    assert found.probabilities.shape == (0, 3) and "gone.png" in found.skipped[1]
    with pytest.raises(UserError, match="no such file"):
        model.predict(listing)


def test_an_unreadable_recording_loses_only_itself(capsys, wearable):
    save("new/good.csv", recording(9, 1))
    save("new/empty.csv", "")
    save("new/odd.csv", recording(9, 1).astype(object).assign(acc_x=["x1", *range(199)]))
    status, out, err = cli(capsys, "predict", wearable, "new")
    assert status == 2 and "empty.csv is empty" in err and "odd.csv, row 2" in err
    assert {row.partition(":")[0] for row in out.split()[1:]} == {"good.csv"}


class Trickle(io.BytesIO):
    """Gives a few bytes at a time."""

    def __init__(self, text, size):
        super().__init__(text.encode())
        self.size = size

    def read1(self, _):
        return self.read(self.size)


def streamed(capsys, monkeypatch, folder, text, size=10**6):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(text, size)))
    status, out, err = cli(capsys, "predict", folder, "-", "--flag")
    return status, pd.read_csv(io.StringIO(out or "sample")), err


@pytest.mark.parametrize(("rate", "size"), [(50, 37), (50, 10**6), (100, 500), (25, 500)])
def test_a_stream_gives_a_files_windows_and_none_across_a_pause(
    capsys, monkeypatch, wearable, rate, size
):
    table = recording(9, 1, 300, rate)
    table.loc[150:, "time"] += 60
    expected = fedsift.load(wearable).predict(save("new.csv", table))
    text = "\ufeffLogger 7\r\n\r\n" + table.to_csv(
        index=False, sep=";", decimal=",", lineterminator="\r\n"
    )
    status, found, err = streamed(capsys, monkeypatch, wearable, text, size)
    assert status == 0 and f"of {len(found)} samples are unfamiliar" in err and "shorter" not in err
    assert found[["0", "1"]].to_numpy() == pytest.approx(expected.probabilities, abs=1e-4)
    starts = [table.time[int(each.partition(":")[2])] for each in expected.samples]
    assert [float(each.replace(",", ".")) for each in found["sample"]] == pytest.approx(starts)


def test_a_garbled_row_does_not_end_a_stream(capsys, monkeypatch, wearable, clinic):
    lines = recording(9, 1).to_csv(index=False).splitlines()
    lines[70] = "0.1,#@!,0.2,101.38"
    status, found, err = streamed(capsys, monkeypatch, wearable, "\n".join(lines), 200)
    assert status == 2 and len(found) == 11 and "stdin, row 71: '#@!'" in err
    assert "before one window" in streamed(capsys, monkeypatch, wearable, "\n".join(lines[:9]))[2]

    lines = Path("wards/b/samples.csv").read_text().splitlines()[:9]
    expected = np.delete(fedsift.load(clinic).predict("wards/b").probabilities[:8, 0], 2)
    lines[3] = "stable,train,3.1,heavy,clerk"
    for size in (20, 10**6):
        status, found, err = streamed(capsys, monkeypatch, clinic, "\n".join(lines), size)
        assert status == 2 and "stdin, row 4: 'heavy'" in err
        assert [*found["sample"]] == [0, 1, 3, 4, 5, 6, 7]
        assert found.septic.to_numpy() == pytest.approx(expected, abs=1e-5)
    assert "no header with any of job" in streamed(capsys, monkeypatch, clinic, "a,b\n1,2\n")[2]


def test_each_window_is_answered_while_the_stream_is_open(wearable):
    lines = recording(9, 1).to_csv(index=False).splitlines(keepends=True)
    command = ["timeout", "120", sys.executable, "-m", "fedsift", "predict", wearable, "-"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        process.stdin.writelines(lines[:33])
        assert process.stdout.readline() == "sample,prediction,0,1\n"
        assert process.stdout.readline().startswith("100.0,1,")
        process.stdin.writelines(lines[33:49])
        assert process.stdout.readline().startswith("100.32,1,")
        process.stdin.close()
        assert process.wait() == 0


def test_cells_and_modalities_are_matched_by_name_and_never_by_luck(clinic, wearable):
    model, table = fedsift.load(clinic), pd.read_csv("wards/b/samples.csv").iloc[:, ::-1]
    expected = model.predict(table).probabilities
    shuffled = {**table, "weight": table.weight[::-1]}
    for form in ([row for _, row in table.iterrows()], [*table.itertuples(index=False)], shuffled):
        assert model.predict(form).probabilities == pytest.approx(expected, abs=1e-6)
    same = model.predict(table.to_dict("list") | {"weight": 70}).probabilities
    assert same == pytest.approx(model.predict(table.assign(weight=70)).probabilities)
    with pytest.raises(UserError, match="of one length"):
        model.predict(table.to_dict("list") | {"weight": [70, 80]})
    assert "does not use 'pulse'" in model.predict(table.assign(pulse=1)).notes[0]
    assert model.predict(
        save("ids.csv", table[:3].assign(id=[7, None, 9]).convert_dtypes())
    ).samples == [
        "7",
        "(row 3)",
        "9",
    ]

    model, fast = fedsift.load(wearable), recording(9, 1, rate=100)
    timed = pd.DataFrame(fast.iloc[:, :3].to_numpy(), pd.to_timedelta(fast.time.tolist(), unit="s"))
    assert model.predict(timed).probabilities == pytest.approx(model.predict(fast).probabilities)
    with pytest.raises(UserError, match="list of data frames"):
        model.predict([fast[:32]])


def test_sensors_that_were_recorded_at_other_times_are_not_fused():
    model = fedsift.load(run(write_signals(Path("data"), 2), rounds=0).out / "model")
    acc = recording(9, 1)
    gyro = acc.drop(columns="acc_z").rename(columns=lambda name: name.replace("acc", "gyro"))
    assert len(model.predict({"acc": acc, "gyro": gyro}).samples) == 11
    with pytest.raises(UserError, match="other times"):
        model.predict({"acc": acc, "gyro": gyro.assign(time=gyro.time + 900)})


def test_a_stream_waits_for_a_coarse_clock_to_tell_its_rate(capsys, monkeypatch, wearable):
    table = recording(9, 1, 600).assign(time=1_700_000_000 + np.arange(600) // 100)
    expected = fedsift.load(wearable).predict(save("new.csv", table)).probabilities
    status, found, _ = streamed(capsys, monkeypatch, wearable, table.to_csv(index=False), 300)
    assert status == 0 and found[["0", "1"]].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_a_stream_outlives_a_dropout_a_quote_and_a_cut_row(capsys, monkeypatch, wearable, clinic):
    table = recording(9, 1, 400)
    table.iloc[100:200, :3] = np.nan
    lines = table.to_csv(index=False).splitlines()
    lines[300], lines[310] = '"' + lines[300], lines[310][9:]
    status, found, err = streamed(capsys, monkeypatch, wearable, "\n".join(lines), 90)
    assert status == 2 and found["sample"].max() > 107
    assert all(each in err for each in ("no readings", "row 301: it is cut", "row 311: it is cut"))
    lines = Path("wards/b/samples.csv").read_text().splitlines()[:4]
    status, found, err = streamed(capsys, monkeypatch, clinic, "\n".join([*lines, "stable,test,3"]))
    assert status == 2 and len(found) == 3 and "row 5: it is cut short" in err
