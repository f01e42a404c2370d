"""Values and rows that too few samples hold are in nothing that leaves."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsift.data.columns import Column
from fedsift.privacy.small_cells import eligible, too_rare
from fedsift.storage.models import open_model
from tests.support.data import waves, write_site
from tests.support.runs import meddling, run

pytestmark = pytest.mark.usefixtures("narrow")


def test_the_few_samples_that_lack_a_label_are_in_no_mean():
    targets = np.c_[np.arange(10) > 0, np.arange(10) % 2 == 0]
    assert eligible(targets, np.arange(10), np.arange(10), 3).tolist() == list(range(1, 10))


def write_clinics(root, loads):
    """`loads` gives the viral load of some rows of the clinic `north`. No other has any."""
    for index, name in enumerate(["north", "south", "west"]):
        rng, labels = np.random.default_rng(index), np.arange(60) % 2
        table = pd.DataFrame(
            {"label": labels, "glucose": rng.normal(5 + 3 * labels), "load": np.nan}
        )
        table["split"] = ["train"] * 48 + ["test"] * 12
        if name == "north":
            for row, load in loads.items():
                table.loc[row, "load"] = load
        (root / name).mkdir(parents=True)
        table.to_csv(root / name / "samples.csv", index=False, na_rep="NA")
    return root


def replies(data, **settings):
    sent = []
    run(data, grid=meddling(lambda _, answer: sent.append(answer()) or sent[-1]), **settings)
    return sent


@pytest.mark.parametrize("strategy", ["sift", "fedavg", "fmcl", "pacfl", "mmfed", "scaffold"])
@pytest.mark.parametrize("common", [{}, {row: 20.0 + row for row in range(0, 40, 2)}])
def test_a_value_that_too_few_samples_hold_influences_nothing_that_leaves(
    tmp_path, strategy, common
):
    """Alone in its column, or alone in its class."""
    first, second = (
        replies(
            write_clinics(tmp_path / str(v), common | {7: v}), strategy=strategy, min_class_size=10
        )
        for v in (48213, 5)
    )
    assert first[:-3] == second[:-3]  # the last are the scores of training alone, among others


def test_a_site_with_no_value_does_not_count_as_zeros(tmp_path):
    done = run(
        write_clinics(tmp_path / "data", {row: 100.0 + row for row in range(21)}), strategy="fedavg"
    )
    moments = open_model(done.out / "sites/west/model").schema_.moments["table"]
    assert moments.counts.tolist() == [144, 21]
    assert (moments.mean[1], moments.variance[1]) == pytest.approx((110, np.var(range(21))))


@pytest.mark.parametrize("strategy", ["sift", "fedavg", "mmfed"])
def test_a_modality_or_channel_that_too_few_samples_hold_is_in_no_update(two_sites, strategy):
    def sent(level):
        labels, rng = np.arange(45) % 3, np.random.default_rng(0)
        acc, gyro = waves(rng, labels), np.full((45, 32, 2), np.nan)
        gyro[:2], acc[:2, :, 0], acc[2:, :, 0] = level, level, np.nan
        write_site(two_sites / "s0.npz", 0, acc=acc, gyro=gyro, split=["train"] * 45)
        done = run(two_sites, {"sift.share": 1}, strategy=strategy)
        return [part.encoders[0].weights for part in done.state.parts.values()]

    np.testing.assert_equal(sent(1.0), sent(7.0))


@given(st.integers(0, 10**6), st.integers(2, 5), st.booleans())
def test_no_class_mean_is_left_with_too_few_values(seed, fewest, several):
    rng = np.random.default_rng(seed)
    targets = (
        rng.random((30, 3)) < 0.3 if several else np.eye(3, dtype=bool)[rng.integers(3, size=30)]
    )
    column = Column.of_array(np.where(rng.random((30, 4)) < [1, 0.8, 0.3, 0.1], 1.0, np.nan))
    while (cells := too_rare(column, targets, np.arange(30), fewest)).any():
        column = column.without(cells)
    assert column.known[:, 0].all()
    for members in [*targets.T, np.ones(30, bool)]:
        counts = column.known[members].sum(axis=0)
        assert ((counts == 0) | (counts >= min(fewest, members.sum()))).all()
