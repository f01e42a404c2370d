"""Wide features: the bank, their sums, and the discriminant on them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsift
from fedsift.models.quantising import quantised, restored
from fedsift.models.wide_bank import wide_bank_for
from fedsift.models.wide_discriminant import WideSums
from fedsift.schema import frame
from strategies.sift.estimators import wide
from tests.support.runs import cli, run
from tests.support.visits import Fleet


def bumps(seed, n, length=400):
    """Two equal bumps. Only how far apart they lie, or where, tells the classes apart."""
    rng, labels = np.random.default_rng(seed), np.arange(n) % 3
    places = np.array([[60, 160], [60, 330], [230, 330]])[labels] + rng.integers(-15, 15, (n, 1))
    shapes = np.exp(-(((np.arange(length) - places[..., None]) / 6) ** 2)).sum(axis=1)
    return {"x": (shapes + 0.1 * rng.normal(size=shapes.shape))[..., None], "label": labels}


@pytest.fixture
def far_apart(tmp_path):
    (tmp_path / "data").mkdir()
    for site in range(3):
        np.savez(f"data/s{site}.npz", **bumps(site, 15))
    np.savez("fresh.npz", **bumps(9, 90))
    return tmp_path / "data"


def accuracy(model):
    return np.mean(
        fedsift.load(model).predict("fresh.npz").probabilities.argmax(1) == np.arange(90) % 3
    )


@pytest.mark.parametrize("way", ["plain", "masked", "visits"])
def test_a_model_tells_where_in_a_long_window_something_happens(far_apart, way, capsys):
    if way == "visits":
        fleet = Fleet(far_apart)
        fleet.visit("s0", "s1", "s2", "s0")
        shared, own = fleet.out / "model", fleet.store("s0") / "model"
    else:
        out = run(far_apart, rounds=0, secure_sum=way == "masked").out
        shared, own = out / "model", out / "sites/s0/model"
    assert min(accuracy(shared), accuracy(own)) > 0.95
    assert cli(capsys, "export", shared, "model.onnx")[0] == 0  # it compares the answers


def test_without_wide_features_it_cannot(far_apart, monkeypatch):
    monkeypatch.setattr(frame, "WIDE_WIDTHS", (0,))
    assert accuracy(run(far_apart, rounds=0).out / "model") < 0.7


@given(st.integers(1, 3000), st.integers(1, 5))
def test_the_bank_spans_a_window_of_any_length(length, channels):
    bank = wide_bank_for(channels, length, 512)
    assert 2 * bank.reach(bank.dilations[-1]) >= length - 9
    signal = np.random.default_rng(0).normal(size=(min(length, 200), channels))
    features = bank.embed([signal, signal[:1], 0 * signal + 3])
    assert features.shape == (3, 512) and np.isfinite(features).all()
    assert bank.embed([signal]) == pytest.approx(features[:1], abs=0.01)


def test_a_table_of_two_thousand_columns_is_learned_as_by_a_pooled_linear_model(tmp_path):
    from sklearn.linear_model import LogisticRegression

    rng, labels = np.random.default_rng(0), np.arange(400) % 4
    means = rng.normal(size=(4, 2000)) * 3 / np.sqrt(2000)
    *sites, fresh = (rng.normal(size=(4, 400, 2000)) + means[labels]).astype("f4")
    (tmp_path / "data").mkdir()
    for index, values in enumerate(sites):
        np.savez(f"data/s{index}.npz", genes=values, label=labels)
    out = run("data", rounds=0).out
    trained = np.vstack([values[:320] for values in sites]), np.tile(labels[:320], 3)
    pooled = LogisticRegression().fit(*trained).score(fresh, labels)
    for model in ("model", "sites/s0/model"):
        found = fedsift.load(out / model).predict({"genes": fresh}).probabilities.argmax(axis=1)
        assert np.mean(found == labels) > pooled - 0.02 > 0.6


def drawn(seed, n=30):
    rng = np.random.default_rng(seed)
    targets = np.eye(3, dtype=bool)[np.arange(n) % 3]
    return (rng.normal(size=(n, 64)) + targets @ rng.normal(size=(3, 64))).astype("f4"), targets


def test_a_pool_holds_the_sums_of_the_other_sites_samples_together():
    sites = [drawn(seed) for seed in range(4)]
    sent = [wide.summary(WideSums.of(*site, 99), rank=5) for site in sites]
    pool = wide.WidePool(3)
    for summary in sent:
        pool.add(summary)
    pool.remove(sent[3])
    found = pool.without(sent[0])
    expected = WideSums.of(*map(np.concatenate, zip(*sites[1:3], strict=True)), 99)
    assert found.counts.tolist() == [20, 20, 20]
    assert found.means == pytest.approx(expected.means, abs=0.05)
    assert found.squares == pytest.approx(expected.squares, rel=0.05)
    joined = WideSums.of(*sites[1], 99).joined(WideSums.of(*sites[2], 99))
    assert joined.squares == pytest.approx(expected.squares, rel=1e-4)


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 8))
def test_a_quantised_number_is_within_half_a_step(seed, rows, bits):
    matrix = np.random.default_rng(seed).normal(size=(rows, 7))
    half_step = np.ptp(matrix, axis=0) / (2**bits - 1) / 2
    assert (abs(restored(quantised(matrix, bits)) - matrix) <= half_step + 0.004).all()


def test_rounding_in_a_flat_signal_moves_no_feature_far():
    flat = [np.full((20, 2), level, "f4") for level in np.linspace(-3, 3, 9)]
    bank = wide_bank_for(2, 20, 512)
    nudged = bank.embed([np.nextafter(signal, np.float32(9)) for signal in flat])
    assert abs(bank.embed(flat) - nudged).max() < 0.01
