"""Sentinels, sites in other units, and a frame that neither can bend."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsift.data.checks.outliers import bounds
from fedsift.models import layers, spaces
from fedsift.schema import frame
from tests.support.data import waves, write_site
from tests.support.runs import Outputs, cli, run


def write_clinics(root, spoil=lambda table: table):
    for index, name in enumerate(["north", "south", "west"]):
        rng, ill = np.random.default_rng(index), np.arange(200) % 2
        table = pd.DataFrame(
            {"glucose": rng.normal(5 + 3.5 * ill), "age": rng.uniform(20, 80, 200)}
        )
        table = spoil(table) if name == "north" else table
        (root / name).mkdir(parents=True)
        table = table.assign(label=ill, split=["train"] * 100 + ["test"] * 100)
        table.to_csv(root / name / "samples.csv", index=False)
    return root


def sentinels(rows):
    return lambda table: table.assign(glucose=table.glucose.mask(table.index.isin(rows), -9999))


FAULTS = {
    "one sentinel": (sentinels([2]), "far from all others in 'glucose'"),
    "many": (sentinels(range(0, 100, 3)), "far from all others in 'glucose'"),
    "mg/dL": (lambda table: table.assign(glucose=18 * table.glucose), "other units in 'glucose'"),
    "kelvins": (
        lambda table: table.assign(glucose=273 + table.glucose),
        "other units in 'glucose'",
    ),
    "thousandths": (lambda table: table / 1000, "other units in 'age', 'glucose'"),
}


@pytest.mark.parametrize("strategy", ["sift", "fedavg"])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_site_cannot_wreck_the_others_and_is_named(tmp_path, capsys, strategy, fault):
    spoil, words = FAULTS[fault]
    clean = run(write_clinics(tmp_path / "clean"), strategy=strategy, rounds=3).summary
    data = write_clinics(tmp_path / "spoiled", spoil)
    _, _, err = cli(
        capsys, "run", "--data", data, "--strategy", strategy, "--rounds=3", "--out=out"
    )
    found = Outputs(tmp_path / "out").summary
    for site, before in clean["sites"].items():
        for score in ("accuracy", "alone_accuracy"):
            slack = 0.03 if site == "north" else 0.011
            assert found["sites"][site][score] >= before[score] - slack > 0.85
    assert not clean["notes"] and [note["site"] for note in found["notes"]] == ["north"]
    assert words in err and "site 'north'" in err
    assert words.replace("'", "&#39;") in (tmp_path / "out/report.html").read_text()


def test_check_names_the_cell_and_the_column_in_other_units(tmp_path, capsys):
    out = cli(capsys, "check", write_clinics(tmp_path / "a", sentinels([2])))[1]
    assert "north/samples.csv, row 4: -9999 in 'glucose'" in out
    out = cli(capsys, "check", write_clinics(tmp_path / "b", FAULTS["mg/dL"][0]))[1]
    assert "north/samples.csv: 'table' seems to be in other units in 'glucose'" in out


def test_a_sensor_in_other_units_is_scaled_by_its_site_and_loses_nothing(signals):
    write_site(
        signals / "s0.npz",
        0,
        acc=9.81 * waves(np.random.default_rng(0), np.arange(45) % 3),
        gyro=None,
    )
    summary = run(signals, rounds=0, unlabelled_sites="s0").summary
    assert summary["sites"]["s0"]["accuracy"] == 1
    assert "'acc' seems to be in other units" in summary["notes"][0]["note"]


@pytest.mark.parametrize("held", [1, 2, 3])
def test_sites_that_differ_only_in_their_classes_are_not_odd(tmp_path, held):
    for site in range(5):
        rng, labels = (
            np.random.default_rng(site),
            (site + np.arange(30) % (held if site < 3 else 1)) % 3,
        )
        table = 5 * np.eye(3)[labels] + 0.1 * rng.normal(size=(30, 3))
        write_site(tmp_path / "data" / f"s{site}.npz", 0, acc=table, gyro=None, label=labels)
    assert not run(tmp_path / "data", strategy="fedavg", rounds=0).summary["notes"]


def test_a_marker_of_a_rare_class_that_one_site_has_is_neither_wild_nor_other_units(tmp_path):
    for site in range(3):
        rng, ill = np.random.default_rng(site), np.arange(220) >= (195 if site == 0 else 200)
        table = np.c_[np.where(ill, 4000, 5) * rng.normal(1, 0.1, 220), rng.normal(size=220)]
        split = ["train"] * 200 + ["test"] * 20
        write_site(
            tmp_path / "data" / f"s{site}.npz", 0, acc=table, gyro=None, label=ill, split=split
        )
    summary = run(tmp_path / "data", rounds=0, prior="uniform").summary
    assert not summary["notes"] and summary["accuracy"] == 1


@given(st.integers(0, 10**6), st.integers(3, 9), st.floats(-8, 8))
def test_no_site_moves_the_frame_by_more_than_a_bounded_factor(seed, sites, power):
    rng = np.random.default_rng(seed)
    values = [rng.normal(3, 1, (50, 2)) for _ in range(sites)]
    values[0] = np.tile(values[0], (100, 1)) * 10**power
    found = frame.build([frame.moments(each) for each in values])
    assert (np.hypot(found.mean, np.sqrt(found.variance)) < 4 * frame.ODD).all()
    assert (found.variance > 0.5 / frame.ODD**2).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: rng.lognormal(0, 2, 2000),
        lambda rng: np.r_[rng.normal(0, 0.001, 1500), rng.normal(0, 3, 500)],
        lambda rng: np.r_[rng.normal(0, 0.01, 70), rng.normal(50, 1, 30)],
        lambda rng: np.r_[np.zeros(999), 1000],
        lambda rng: np.r_[rng.choice([0, 1, 2, 5], 70), rng.choice([500, 1000], 30)],
        lambda rng: np.zeros(9),
    ],
    ids=[
        "a heavy tail",
        "a sensor that mostly rests",
        "two clusters",
        "a rare flag",
        "doses",
        "constant",
    ],
)
def test_sound_data_has_no_wild_values(make):
    values = make(np.random.default_rng(0))
    assert np.isinf(bounds(values[:, None])).all()
    if values.any():
        low, _ = bounds(np.r_[values, -1e4 * np.abs(values).max()][:, None])
        assert -1e4 * np.abs(values).max() < low[0] <= values.min()


def test_the_space_is_frozen_and_can_bend():
    """Stored sums depend on these numbers."""
    columns = np.random.RandomState(1).uniform(-2, 2, (400, 2))
    curved = layers.apply(spaces.curves(2, 256), columns)
    wide = np.ones((1, 600), "f4") @ spaces.projection(600, 512)
    assert (float(curved[0].sum()), float(wide.sum())) == pytest.approx((6.562, 5.369), abs=0.01)
    inside = np.hypot(*columns.T) < 1.4
    fit = np.linalg.lstsq(curved, 2.0 * inside - 1, rcond=1e-3)[0]
    assert np.mean((curved @ fit > 0) == inside) > 0.95
