"""sift's sums: against scikit-learn on the pooled data, and as totals that sites join and leave."""

from dataclasses import astuple, replace
from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.covariance import EmpiricalCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fedsift
from fedsift.maths.labelling import ONE_LABEL, SEVERAL_LABELS
from fedsift.models.trees import Trees
from fedsift.schema import frame
from fedsift.values import Contribution, Factor, Schema
from strategies.maths import factors, shapley
from strategies.sift import config
from strategies.sift.estimators import tuning
from strategies.sift.estimators.pooling import pooled
from strategies.sift.estimators.posterior import Axes, Posterior, UnpackedPrior
from strategies.sift.estimators.sums import SummedSites, Sums
from strategies.site.summaries import class_means
from tests.support.data import write_site
from tests.support.runs import meddling, run

WIDTH, CLASSES = 6, 3


def draw(rng, count, shift=0.0):
    labels = np.arange(count) % CLASSES
    mixing = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)) + 2 * np.eye(WIDTH)
    points = (rng.normal(size=(count, WIDTH)) + 1.5 * np.eye(WIDTH)[labels]) @ mixing
    return points + shift, labels


def totals_of(points, labels):
    return SummedSites.of(Sums.of(points, np.eye(CLASSES, dtype=bool)[labels], ONE_LABEL))


def test_the_model_from_the_sums_is_scikit_learns_on_the_pooled_data(monkeypatch):
    rng = np.random.default_rng(1)
    sites = [draw(rng, 60, shift) for shift in (0, 0.5, -1, 2)]
    points, labels = map(np.concatenate, zip(*sites, strict=True))
    theirs = LinearDiscriminantAnalysis("lsqr", covariance_estimator=EmpiricalCovariance())
    theirs.fit(points, labels)

    totals = reduce(add, (totals_of(*site) for site in sites))
    means, support = totals.class_means()
    between_sites = (totals.products - (means.T * totals.trust) @ means) * 240 / totals.trust.sum()
    covariance = (totals.scatter + between_sites) / 240
    assert support == pytest.approx([4, 4, 4])
    assert means == pytest.approx(theirs.means_)
    assert covariance == pytest.approx(theirs.covariance_)

    for name in ("SHRINKAGE", "HARDNESS"):
        monkeypatch.setattr(config, name, 0)
    prior = replace(UnpackedPrior.of(pooled(totals), CLASSES, WIDTH), within=covariance)
    prior = replace(prior, between=0 * covariance)
    none = Sums.of(points[:0], np.zeros((0, CLASSES), bool), ONE_LABEL)
    ours = Posterior.of(prior, none, multi_label=False).gaussian()
    fresh = draw(rng, 600)[0]
    assert np.array_equal(ours.apply(fresh).argmax(axis=1), theirs.predict(fresh))


def test_the_shared_model_of_a_run_answers_as_scikit_learn_does_on_the_pooled_data(tmp_path):
    rng = np.random.default_rng(2)
    sites = [draw(rng, 600) for _ in range(4)]
    for index, (points, labels) in enumerate(sites):
        write_site(tmp_path / "data" / f"s{index}.npz", 0, acc=points, gyro=None, label=labels)
    theirs = LinearDiscriminantAnalysis().fit(*map(np.concatenate, zip(*sites, strict=True)))
    fresh, truth = draw(rng, 3000)
    found = fedsift.load(run(tmp_path / "data", rounds=0).out / "model").predict({"acc": fresh})
    assert np.mean(np.array(found.labels, int) == truth) > theirs.score(fresh, truth) - 0.025
    assert found.probabilities.max(axis=1).mean() == pytest.approx(
        theirs.score(fresh, truth), abs=0.05
    )


@given(st.integers(0, 10**6), st.permutations(range(4)))
def test_order_does_not_matter_and_a_site_can_be_taken_out(seed, order):
    rng = np.random.default_rng(seed)
    each = [totals_of(*draw(rng, rng.integers(1, 40), 10 * rng.normal())) for _ in range(5)]
    first = reduce(add, each[:4])
    for other in (reduce(add, (each[index] for index in order)), first + each[4] - each[4]):
        for ours, expected in zip(astuple(other), astuple(first), strict=True):
            assert ours == pytest.approx(expected, abs=1e-8)
    assert not (each[4] + each[0] - each[0] - each[4]).class_means()[1].any()


@pytest.mark.parametrize("labels", [ONE_LABEL, SEVERAL_LABELS])
def test_what_a_site_sends_gives_its_sums_back(labels):
    rng = np.random.default_rng(0)
    points, classes = draw(rng, 90)
    targets = (
        np.eye(CLASSES, dtype=bool)[classes] if labels.exclusive else rng.random((90, 3)) < 0.4
    )
    own = Sums.of(points, targets, labels)
    sent = Contribution(
        signature=class_means(points, targets),
        moments=frame.moments(points),
        scatter=factors.factor(own.scatter, WIDTH),
    )
    schema = Schema(classes=[*"abc"], multi_label=not labels.exclusive, modalities={}, moments={})
    found = Sums.received(sent, schema)
    assert found.counts.tolist() == own.counts.tolist()
    assert found.degrees_of_freedom == own.degrees_of_freedom
    assert found.means == pytest.approx(own.means, abs=1e-5)
    assert np.abs(found.scatter - own.scatter).max() < 0.03 * own.scatter.max()


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(0, 45))
def test_a_factor_is_positive_keeps_its_diagonal_and_has_a_known_size(seed, width, rank):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(30, width)) * np.exp(rng.normal(size=width))
    scatter, sent = points.T @ points, factors.factor(points.T @ points, rank)
    found = factors.matrix(Factor.unpack(sent.pack()))
    assert found.diagonal() == pytest.approx(scatter.diagonal(), rel=0.2, abs=1e-3 * scatter.max())
    assert np.linalg.eigvalsh(found).min() > -1e-9 * found.max()
    assert len(sent.pack()) == len(Factor.blank(width, min(rank, width)).pack())
    fitting = Factor.blank(width, factors.rank_within(width, 10 * rank, width))
    assert len(fitting.pack()) <= len(Factor.blank(width, 0).pack()) + 10 * rank


def test_a_small_site_sends_too_few_directions_to_span_its_samples(signals, monkeypatch):
    write_site(signals / "s0.npz", 0, n=3, classes=[1], split=["train"] * 3)
    members = run(signals, rounds=0).state.members
    assert [len(members[site].contributions["acc"].scatter.steps) for site in ("s0", "s1")] == [
        0,
        11,
    ]
    monkeypatch.setattr(
        "strategies.sift.estimators.contributing.most_directions", lambda samples, _: samples
    )
    sent = []
    done = run(signals, rounds=0, grid=meddling(lambda _, a: sent.append(a()) or sent[-1]))
    assert not any(b"diagonal" in reply for reply in sent)
    assert not any(member.contributions for member in done.state.members.values())


def test_a_posterior_by_hand():
    """W = B = 1 in one dimension. The site has many samples of class 0, two above the usual."""
    prior = UnpackedPrior(
        np.full(2, 1e9), np.array([[0.0], [10.0]]), np.full(2, 1e9), None, 0, None
    )
    axes = Axes(np.eye(1, dtype="f4"), np.ones(1))
    local = Sums(np.array([1e9, 0]), np.array([[2.0], [0.0]]), None, 0)
    found = Posterior(prior, local, axes, multi_label=False).gaussian()
    # Of a variance of 0.3 + 0.7 + 0.2, the offset explains 0.3 and the class's deviation 0.7.
    assert found.means.ravel() == pytest.approx([2 * 1.0 / 1.2, 10 + 2 * 0.3 / 1.2], abs=1e-4)
    assert found.variances[1, 0] == pytest.approx(1 + 0.7 + 0.3 * 0.9 / 1.2, abs=1e-4)


def test_a_schedule_is_chosen_only_if_it_helps_across_sites():
    def schedule(*gains):
        reports = []
        for gain in gains:
            reports.append(tuning.Rehearsal.blank())
            reports[-1].right[:], reports[-1].share_losses[:] = [50, 50, 50 + gain], 1
        return tuning.tuned(
            tuning.tally([each.packed() for each in reports] + [np.ones(3)])
        ).em_schedule

    assert (schedule(3, 4, 5, 2), schedule(30, -9, -8, -7), schedule(-1, -1, 0, 0)) == (2, 0, 0)


def test_trees_kept_as_arrays_vote_as_scikit_learns_do():
    from sklearn.ensemble import ExtraTreesRegressor

    points, labels = draw(np.random.default_rng(0), 90)
    points, targets = points.astype("f4"), np.eye(CLASSES, dtype=bool)[labels]
    theirs = ExtraTreesRegressor(20, max_features="sqrt", random_state=0).fit(
        points[:60], targets[:60]
    )
    ours = Trees.extra(points[:60], targets[:60], np.arange(60), 20)
    assert ours.apply(points[60:]) == pytest.approx(theirs.predict(points[60:]), abs=1e-3)


def test_shapley_values_of_a_sum_take_the_short_way_to_the_same_numbers():
    inputs = np.random.default_rng(0).normal(size=(12, shapley.EXACT_UP_TO + 2, 3))
    calls = []

    def predict(blocks):
        calls.append(blocks.shape[1])
        return ONE_LABEL.probabilities(blocks.sum(axis=1))

    long, short = (
        shapley.shapley_values(predict, inputs, np.random.default_rng(1), a) for a in (0, 1)
    )
    assert short == pytest.approx(long)
    assert calls[-1] == 1
