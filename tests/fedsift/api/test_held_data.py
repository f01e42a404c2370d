"""Sites that a program holds give what the same samples in files give."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsift
from fedsift.config.settings import Settings
from fedsift.data.federation import reading_of
from fedsift.data.reading.held import read_held
from tests.support.data import picture
from tests.support.runs import TINY
from tests.support.sheets import ward, wards

pytestmark = pytest.mark.usefixtures("narrow")


def test_data_frames_are_read_as_their_files_are_and_written_nowhere():
    frames = {"north": ward(0), "süd": ward(1)}
    frames["north"]["mrn"] = [f"secret-{row:04}" for row in range(len(frames["north"]))]
    held = fedsift.run(data=frames, rounds=0)
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"secret-0" not in written
    assert held.summary == fedsift.run(wards(**frames), rounds=0).summary
    columns = {name: frame.to_dict("list") for name, frame in frames.items()}
    assert fedsift.run(columns, rounds=0).summary == held.summary


def test_arrays_are_read_as_their_files_are_in_a_comparison(two_sites):
    sites = {path.stem: dict(np.load(path)) for path in two_sites.iterdir()}
    sites["s1"]["label"] = sites["s1"]["label"].astype(object)
    held, saved = (
        fedsift.compare(data, "fedavg", seeds=1, rounds=1, encoder="head")
        for data in (sites, two_sites)
    )
    assert held.runs["fedavg"][0].summary == saved.runs["fedavg"][0].summary


@pytest.mark.parametrize("table", [np.ma.masked_equal([1, -9, 3], -9), [1, None, 3]])
@pytest.mark.parametrize("labels", [["süd", np.nan, "nord"], ["süd".encode(), None, b"nord"]])
def test_gaps_and_bytes_mean_the_same_among_columns_and_among_arrays(table, labels):
    reading = reading_of(Settings())
    as_rows = table[:, None] if np.ma.isMA(table) else [[cell] for cell in table]
    as_columns = {"x": table, "label": labels, "split": ["train"] * 3}
    for data in (as_columns, {"table": as_rows, "label": pd.Series(labels)}):
        samples = read_held("a", data, reading)
        assert list(samples.labels) == [("süd",), (), ("nord",)]
        np.testing.assert_equal(samples.columns["table"].values, [[1], [np.nan], [3]])


def test_images_may_be_a_list_or_an_array_and_the_next_run_has_its_own_data():
    rng, labels = np.random.default_rng(0), np.arange(30) % 3
    pictures = [[picture(rng, label) for label in labels] for _ in range(2)]
    results = [
        fedsift.run(
            {site: {"img": form(pictures[site]), "label": [*labels]} for site in sites},
            embedder=TINY,
            rounds=0,
        ).summary
        for form, sites in [(list, [0, 1]), (np.stack, [0, 1]), (list, [1])]
    ]
    assert results[0] == results[1] and results[0]["accuracy"] == 1
    assert list(results[2]["sites"]) == ["1"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pd.DataFrame({"x": [1]}), "cannot be a DataFrame. Give a path, or a dict of sites"),
        ({}, "no sites"),
        ({1: {}, "1": {}}, "a name of its own"),
        ({"acc": np.zeros((9, 3))}, "Site 'acc' is a ndarray"),
        ({"a": pd.DataFrame({"x": []})}, "Site 'a' has no samples"),
        ({"a": pd.DataFrame({"x": [1], "label": [["b", "c"]]})}, "'label' holds more than one"),
        ({"a": {"acc": np.zeros((9, 3)), "label": ["b"] * 8}}, "'acc' has 9, 'label' has 8"),
        ({"a": {"acc": [[1, 2], [3]], "label": ["b", "c"]}}, "'acc' differ in shape"),
        ({"a": {"acc": [{"x": 1}], "label": ["b"]}}, "'acc' is neither numbers"),
        ({"a": {"acc": [[[1, 2], [3]]], "label": ["b"]}}, "'acc' differ in shape"),
        ({"a": {"acc": np.full((1, 2, 2, 3), "x"), "label": ["b"]}}, "A modality is numbers"),
        ({"a": {"lab": pd.DataFrame({"x": [1]}), "label": ["b"]}}, "lose its columns' names"),
        ({"a": {"x": pd.Series([1, 2]), "label": pd.Series([3, 4])[::-1]}}, "different indexes"),
    ],
)
def test_bad_data_gets_a_message_that_names_the_cause(data, cause):
    with pytest.raises(fedsift.UserError, match=cause):
        fedsift.run(data)
    assert not Path("runs").exists()
