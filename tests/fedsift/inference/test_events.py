"""`predict --events`, on a file and on a stream."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsift
from fedsift.inference.events import CHANGE_COST, LEAST_CHANCE, Place, Smoother
from tests.support.data import CLASSES, waves
from tests.support.runs import cli

pytestmark = pytest.mark.usefixtures("narrow")


def smoothed(chances, stride=1.0):
    smoother = Smoother(stride)
    events = []
    for index, row in enumerate(chances):
        events += smoother.add(
            Place("", 10 * index, 10 * index + 9), dict(zip("abc", row, strict=False))
        )
    return [(event.start, event.end, event.prediction) for event in [*events, *smoother.close()]]


def test_a_slip_is_smoothed_over_and_a_change_is_not():
    a, b = (0.9, 0.1), (0.1, 0.9)
    assert smoothed([a] * 5 + [b] + [a] * 4 + [b] * 5) == [(0, 99, "a"), (100, 149, "b")]


@given(st.lists(st.tuples(*[st.floats(0, 1)] * 3), min_size=1, max_size=6))
def test_the_events_are_the_best_of_all_paths(chances):
    logs = np.log(np.maximum(chances, LEAST_CHANCE))

    def worth(path):
        return logs[range(len(path)), path].sum() - CHANGE_COST * np.count_nonzero(np.diff(path))

    events = smoothed(chances)
    path = ["abc".index(name) for start, end, name in events for _ in range(start, end, 10)]
    assert worth(path) == pytest.approx(max(map(worth, np.ndindex((3,) * len(chances)))))


def test_an_event_is_given_soon_after_it_ends():
    smoother, ended_at = Smoother(1.0), []
    for index in range(40):
        chances = {"a": float(index < 20), "b": float(index >= 20)}
        ended_at += [index for _ in smoother.add(Place("", index, index + 1), chances)]
    assert len(ended_at) == 1 and ended_at[0] < 25


def trained(modality):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    site = {modality: waves(rng, labels), "label": np.array(CLASSES)[labels]}
    return fedsift.run({"a": site}, rounds=0, window=32).out / "sites/a/model"


def recording(modality, kinds):
    """320 rows of each class, with a burst of another in the middle of each."""
    rng = np.random.default_rng(1)
    stretches = waves(rng, kinds, length=320)
    stretches[:, 144:176] = waves(rng, (np.array(kinds) + 1) % 3)
    return pd.DataFrame(stretches.reshape(-1, 3), columns=[f"{modality}_{i}" for i in range(3)])


def predicted(capsys, monkeypatch, folder, *options):
    """From the file, and from the same rows on stdin."""
    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(Path("day.csv").read_bytes())))
    monkeypatch.setattr(sys, "stdin", stdin)
    results = [cli(capsys, "predict", folder, data, *options) for data in ("day.csv", "-")]
    assert [status for status, _, _ in results] == [0, 0], results
    return [pd.read_csv(io.StringIO(out)) for _, out, _ in results]


@pytest.mark.parametrize("modality", ["x", "z", "accel", "left arm"])
def test_a_stream_is_read_whatever_the_modality_is_named(capsys, monkeypatch, modality):
    recording(modality, [0, 2]).to_csv("day.csv", index=False)
    of_file, of_stream = predicted(capsys, monkeypatch, trained(modality))
    assert of_file.prediction.tolist() == of_stream.prediction.tolist()
    assert (of_file.prediction.iloc[0], of_file.prediction.iloc[-1]) == ("rest", "walk")


def test_twelve_events_come_out_as_twelve_with_their_times(capsys, monkeypatch):
    folder, kinds = trained("acc"), [0, 1, 2, 1] * 3
    rows, steps = recording("acc", kinds), np.arange(320 * 12)
    dates = pd.Timestamp("2024-03-01") + pd.to_timedelta(steps, "s")
    for clock, as_steps in [
        ({}, lambda times: times),
        ({"time (ms)": 5000 + 20 * steps}, lambda times: (times - 5000) / 20),
        (
            {"time": dates},
            lambda times: (pd.to_datetime(times, format="ISO8601") - dates[0]).dt.total_seconds(),
        ),
    ]:
        rows.assign(**clock).to_csv("day.csv", index=False)
        events, of_stream = predicted(capsys, monkeypatch, folder, "--events")
        assert events.equals(of_stream) and [*events] == ["start", "end", "prediction"]
        assert events.prediction.tolist() == [CLASSES[kind] for kind in kinds]
        assert np.abs(as_steps(events.start) - 320 * np.arange(12)).max() <= 24
        assert as_steps(events.end).iloc[-1] == steps[-1]
    plain = predicted(capsys, monkeypatch, folder)[0].prediction
    assert (plain != plain.shift()).sum() > 30


def test_no_event_spans_a_pause_or_two_recordings(capsys):
    folder, rows = trained("acc"), recording("acc", [0])
    Path("days").mkdir()
    for day in "ab":
        times = np.arange(320) / 50 + 600 * (np.arange(320) >= 256)
        rows.assign(time=times).to_csv(f"days/{day}.csv", index=False)
    starts = [
        row.split(",")[0] for row in cli(capsys, "predict", folder, "days", "--events")[1].split()
    ]
    assert starts[1:] == ["a.csv:0", "a.csv:605.12", "b.csv:0", "b.csv:605.12"]
