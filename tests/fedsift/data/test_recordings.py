"""Recordings as devices write them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsift
from fedsift.data.reading.signals import resampled
from fedsift.errors import UserError
from tests.support.runs import run
from tests.support.sheets import faults, read, review, save

START = 1_650_000_000
ROWS = np.arange(100)
SECONDS = ROWS / 25 + 300 * (ROWS >= 50)
"""25 Hz, with a pause half way."""
MOMENTS = pd.to_datetime(START + SECONDS, unit="s").round("ms")
WAVE = np.sin(ROWS).round(3)


def windows(table, **settings):
    samples = read(save("site/day.csv", table).parent, window=20, stride=20, **settings)
    assert not faults(samples)
    return samples


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Time (s)", SECONDS),
        ("t", 1000 * SECONDS),
        ("epoc (ms)", (1000 * (START + SECONDS)).round()),
        ("loggingTime(txt)", MOMENTS.strftime("%Y-%m-%dT%H:%M:%S.%f+0100")),
        ("Zeit", START + SECONDS),
        ("c7", (10**9 * SECONDS).round().astype(int) + START * 10**9),
        ("when", MOMENTS.strftime("%d.%m.%Y %H:%M:%S.%f")),
        ("lap", [f"{int(s // 60):02}:{s % 60:05.2f}" for s in SECONDS]),
        ("lap", [f"{int((s + 3599) // 60 % 60):02}:{(s + 59) % 60:05.2f}" for s in SECONDS]),
        ("since", pd.to_timedelta(SECONDS, "s").round("ms").astype(str)),
    ],
)
def test_a_clock_is_no_input_and_tells_the_rate_and_the_pause(name, cells):
    samples = windows({name: cells, "emg": WAVE, "label": "grip"})
    assert list(samples.columns) == ["emg"] and samples.columns["emg"].rate == 25
    assert samples.spans[:, 0].tolist() == [0, 20, 50, 70]


def test_every_clock_and_counter_is_left_out():
    table = {"Sample": ROWS, "unix": START + SECONDS, "elapsed (s)": SECONDS, "emg": WAVE}
    assert list(windows(table | {"label": "grip"}).columns) == ["emg"]


def test_a_setting_keeps_a_ramp_that_looks_like_a_clock():
    table = {"depth": ROWS / 4, "emg": WAVE, "label": "dive"}
    assert list(windows(table).columns) == ["emg"]
    assert list(windows(table, time_column="none").columns) == ["depth", "emg"]


@pytest.mark.parametrize(
    "spelling",
    ["acc_{}", "Acc {} (m/s^2)", "acc{}", "{}-axis (g)", "ACC.{} [g]", "{} acc", "{} (m/s²)"],
)
def test_axes_are_one_modality_however_they_are_headed(spelling):
    axes = {spelling.format(axis): WAVE + offset for offset, axis in ((2, "z"), (0, "x"), (1, "y"))}
    (name, column), *others = windows(axes | {"label": "sit"}).columns.items()
    assert (name, column.channels, others) == ("acc", ["acc_x", "acc_y", "acc_z"], [])
    assert column.values[0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\n,s,m/s2,m/s2\n", 1),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace("\n", ";\n"),
        lambda text: text.replace("\n", ";\n").replace(";", "", 1),
    ],
)
def test_a_row_of_units_and_a_trailing_separator_are_harmless(saved):
    table = pd.DataFrame({"label": "sit", "time": SECONDS, "acc_x": WAVE, "acc_y": WAVE[::-1]})
    assert windows(saved(table.to_csv(index=False))).digests == windows(table).digests


@pytest.mark.parametrize("name", ["{}_{}.csv", "{}/{}.csv"])
def test_a_file_per_sensor_is_joined_by_time(name):
    """Both sensors measure one slow wave, so laid on one clock they must agree."""
    for take, begin in (("morning", 0), ("evening", 30_000)):
        for sensor, rate, late in (("Accelerometer", 50, 0), ("Gyroscope", 20, 0.013)):
            time = begin + late + np.arange(4 * rate) / rate
            table = {"timestamp": 1000 * (START + time), "x": np.sin(time), "y": np.cos(time)}
            table |= {"label": take} if rate == 50 else {}
            save("site/" + name.format(take, sensor), table)
    samples = read("site", window=50, stride=50)
    acc, gyro = samples.columns["acc"], samples.columns["gyro"]
    assert samples.labels == [("evening",)] * 4 + [("morning",)] * 4 and acc.rate == gyro.rate == 50
    assert gyro.values == pytest.approx(acc.values, abs=0.03)


def test_a_sensor_that_stopped_early_is_missing_and_not_made_up():
    time = np.arange(200) / 50
    save("site/a_acc.csv", {"time": time, "x": np.sin(time), "y": 1, "label": "sit"})
    save("site/a_gyro.csv", {"time": time[:100], "x": np.sin(time[:100]), "y": 1})
    gyro = read("site", window=50, stride=50).columns["gyro"]
    assert gyro.present.tolist() == [True, True, False, False]


def gaits(path, rate, seed=0):
    """Running is walking at twice the pace, so at twice the rate it would look like it."""
    time, rng = np.arange(60 * rate) / rate, np.random.default_rng(seed)
    running = time // 10 % 2
    step = np.sin(2 * np.pi * 2 * (1 + running) * time) + rng.normal(0, 0.1, len(time))
    return save(path, {"time": time, "step": step, "label": np.where(running, "run", "walk")})


def test_two_rates_are_refused_by_name_or_resampled():
    gaits("sites/a/day.csv", 50), gaits("sites/b/day.csv", 100)
    assert "100 Hz against 50 Hz. Set rate=50" in review("sites")[0]
    assert review("sites", rate=50) == ("", "")
    a, b = (read(f"sites/{site}", rate=50).columns["step"].values for site in "ab")
    assert a.shape == b.shape and np.abs(a - b).mean() < 0.15


def test_a_model_resamples_a_recording_to_its_own_rate():
    gaits("sites/a/day.csv", 50), gaits("sites/b/day.csv", 50, seed=1)
    model = fedsift.load(run("sites", rounds=0).out / "model")
    for rate in (100, 25):
        answers = model.predict(gaits("new.csv", rate, seed=2))
        assert answers.labels == [label for (label,) in read("sites/a").labels]
        assert any(f"resampled from {rate} Hz to 50 Hz" in note for note in answers.notes)
    save("slow.csv", {"time (h)": np.arange(500), "step": 0})
    with pytest.raises(UserError, match="too far from 50 Hz"):
        model.predict("slow.csv")


@settings(max_examples=25)
@given(st.integers(32, 200), st.integers(32, 200), st.floats(-1000, 1000))
def test_resampling_keeps_a_slow_wave_and_its_level(before, after, level):
    def wave(rows):
        return (level + np.sin(4 * np.pi * np.arange(rows) / rows))[:, None].astype("f4")

    inner = slice(after // 8, -after // 8)
    assert resampled(wave(before), after)[inner] == pytest.approx(wave(after)[inner], abs=0.03)


def test_a_subjects_number_among_the_channels_is_doubted():
    save("site/day.csv", {"wearer": ROWS // 50 * -3 + 7, "emg": WAVE, "label": ROWS // 50})
    assert "ignore=wearer" in review("site", window=20)[1]


def test_a_distance_is_no_clock():
    table = {"time (s)": ROWS, "Distance (m)": 2.5 * ROWS + WAVE / 9, "label": "jog"}
    assert {m: c.rate for m, c in windows(table).columns.items()} == {"distance": 1}


def test_a_rate_above_the_header_stands_in_for_a_clock():
    rows = pd.DataFrame({"Accelerometer X": WAVE, "Accelerometer Y": 0, "label": "sit"})
    samples = windows("--- Logged at 30 Hz ---\n" + rows.to_csv(index=False))
    assert samples.columns["acc"].rate == 30


def test_stated_units_are_converted_within_a_site_and_for_a_model():
    def write(path, unit, size):
        level = size * (1 + ROWS // 50 + WAVE / 9)
        return save(path, {f"x ({unit})": level, f"y ({unit})": 0, "label": ROWS // 50})

    write("sites/a/1.csv", "g", 1), write("sites/a/2.csv", "mg", 1000)
    write("sites/b/1.csv", "m/s^2", 9.80665)
    values = read("sites/a", window=10).columns["acc"].values
    assert values[:18] == pytest.approx(values[18:], abs=1e-5)
    assert "in g at 'a' and in m/s² at 'b'" in review("sites", window=10)[1]
    model = fedsift.load(run("sites", window=10, rounds=0).out / "sites/b/model")
    same_unit, converted = (
        model.predict(path).probabilities for path in ("sites/b", "sites/a/2.csv")
    )
    assert converted == pytest.approx(same_unit, abs=1e-3)


def test_a_recording_without_a_header_is_refused():
    with pytest.raises(UserError, match="Give it a header"):
        windows("\n".join(f"33,walk,{i}.5,0.25" for i in range(50)))
