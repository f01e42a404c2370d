import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import f1_score, roc_auc_score, silhouette_score

from fedsift.maths import metrics
from fedsift.maths.labelling import ONE_LABEL, SEVERAL_LABELS
from fedsift.models.discriminant import Discriminant
from fedsift.privacy.small_cells import eligible
from fedsift.schema import frame
from fedsift.schema.frame import moments
from fedsift.values import Contribution, Signature
from strategies.maths import distances, grouping
from strategies.maths.averaging import weighted_mean
from strategies.maths.selection import priority
from strategies.sift.estimators.group_means import MeansPool
from strategies.sift.estimators.groups import find_groups
from strategies.site.summaries import class_means

seeds = st.integers(0, 2**32 - 1)


def signature(**classes):
    means, counts = zip(*classes.values(), strict=True)
    labels = ["abc".index(name) for name in classes]
    return Signature(vectors=np.array(means, "f4"), classes=labels, counts=list(counts))


def test_distance_matches_numbers_worked_by_hand():
    sites = [
        signature(a=([1, 0], 6), b=([0, 2], 2)),
        signature(a=([3, 4], 1), b=([0, 1], 1), c=([1, 1], 2)),
    ]
    # Shares (.75, .25) and (.25, .25, .5) give v = (.25, .25) and an overlap of .5.
    plain = (0.25 * (1 - 3 / 5.001) + 0.25 * (1 - 2 / 2.001)) / 0.501
    assert distances.overlap_aware(sites) == pytest.approx(
        np.array([[0, 2], [2, 0]]) * plain, rel=1e-5
    )
    assert distances.overlap_aware(sites, alpha=0)[0, 1] == pytest.approx(plain, rel=1e-5)
    assert distances.overlap_aware(sites, beta=1.5)[0, 1] == pytest.approx(1.5 * plain, rel=1e-5)


def test_pairs_without_a_shared_class_get_the_percentile():
    sites = [signature(a=([1, 0], 1)), signature(a=([0, 1], 1)), signature(a=([1, 1], 1))]
    found = distances.overlap_aware([*sites, signature(b=([1, 0], 1))])
    finite = squareform(found[:3, :3])
    assert found[3, :3] == pytest.approx(
        min(2 * np.percentile(finite, 95), np.percentile(finite, 99))
    )


def test_what_the_paper_leaves_open():
    apart = distances.overlap_aware([signature(a=([1, 0], 1)), signature(b=([1, 0], 1))])
    assert apart[0, 1] == 1
    zero = distances.overlap_aware([signature(a=([0, 0], 1)), signature(a=([1, 0], 1))])
    assert zero[0, 1] == pytest.approx(1 / 1.001)
    assert grouping.agglomerate(apart, k=5).labels.tolist() == [0, 1]
    assert grouping.agglomerate(apart).labels.tolist() == [0, 0]
    assert grouping.agglomerate(np.zeros((5, 5))).labels.tolist() == [0] * 5
    assert grouping.agglomerate(np.zeros((1, 1)), k=3).labels.tolist() == [0]


def test_blocks_of_the_distance_matrix_join_up():
    rng = np.random.default_rng(0)
    sites = [
        signature(a=(rng.normal(size=4), 2), b=(rng.normal(size=4), i + 1)) for i in range(300)
    ]
    pair = distances.overlap_aware([sites[7], sites[290]])[0, 1]
    assert distances.overlap_aware(sites)[290, 7] == pytest.approx(pair, rel=1e-5)


@pytest.mark.parametrize(
    ("variation", "expected"), [(0.2, 2), (0.5, 5), (0.9, 8)], ids=["low", "middle", "high"]
)
def test_automatic_k_takes_the_best_peak_in_its_window(variation, expected):
    scores = dict(enumerate([0, 0.4, 0.3, 0.35, 0.5, 0.45, 0.5, 0.6, 0.1, 0.05], 1))
    assert grouping.choose_k(variation, scores)[0] == expected


def test_automatic_k_without_a_peak_takes_the_best_of_all():
    assert grouping.choose_k(0.9, {1: 0, 2: 0.9, 3: 0.8, 4: 0.7})[0] == 2


def test_linkages_and_thresholds():
    line = squareform(pdist(np.array([[0], [1], [2.1], [3.3], [4.6]])))
    assert grouping.agglomerate(line, "single", k=2).labels.tolist() == [0, 0, 0, 0, 1]
    assert grouping.agglomerate(line, "complete", k=2).labels.tolist() == [0, 0, 1, 1, 1]
    assert grouping.agglomerate(line, "single", at=1.15).labels.tolist() == [0, 0, 0, 1, 2]


@given(seeds, st.integers(2, 6))
def test_silhouette_matches_scikit_learn(seed, k):
    between = squareform(pdist(np.random.default_rng(seed).normal(size=(12, 3))))
    labels = grouping.agglomerate(between, k=k).labels
    assert labels.max() == k - 1
    expected = silhouette_score(between, labels, metric="precomputed")
    assert grouping.silhouette(between, labels) == pytest.approx(expected)


def test_smallest_angle_matches_scipy():
    rng = np.random.default_rng(0)
    a, b = (np.linalg.qr(rng.normal(size=(9, rank)))[0] for rank in (3, 2))
    expected = np.degrees(subspace_angles(a, b).min())
    assert distances.smallest_angle([a.T, b.T])[0, 1] == pytest.approx(expected)


def test_priority_matches_numbers_worked_by_hand():
    found = priority(impact=[2, 6, 3], size=[100, 300, 200], recency=[0.25, 1, 0.5])
    assert found == pytest.approx([(0 + 1 + 0.25) / 3, (1 + 0 + 1) / 3, (0.25 + 0.5 + 0.5) / 3])
    assert priority([5], [7], [0.5], (0, 0, 1)) == pytest.approx([0.5])


def test_the_mean_is_weighted_and_holds_one_update_at_a_time():
    def peak(count):
        tracemalloc.start()
        mean = weighted_mean(({"w": np.full(50_000, i, "f4")}, i) for i in range(1, count + 1))
        assert mean["w"][0] == pytest.approx((2 * count + 1) / 3)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(200) < 1.1 * peak(4)


@given(seeds)
def test_scores_from_counts_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(300) % 4
    targets = np.eye(4, dtype=bool)[labels]
    odds = np.exp(2 * rng.normal(size=(300, 4)) + 2 * targets)
    found = odds / odds.sum(axis=1, keepdims=True)
    counts = ONE_LABEL.confusion(targets, ONE_LABEL.decide(found))
    assert metrics.macro_f1(counts) == pytest.approx(
        f1_score(labels, found.argmax(1), average="macro")
    )
    exact = roc_auc_score(labels, found, multi_class="ovr")
    assert metrics.auc(metrics.histograms(targets, found)) == pytest.approx(exact, abs=0.005)
    several = SEVERAL_LABELS.confusion(targets, found > 0.5)
    assert metrics.macro_f1(several) == pytest.approx(
        f1_score(targets, found > 0.5, average="macro")
    )


@given(seeds, st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_pooled_moments_are_those_of_the_union(seed, sizes):
    parts = [np.random.default_rng([seed, i]).normal(i, 1, (n, 3)) for i, n in enumerate(sizes)]
    pooled = frame.pool([moments(part) for part in parts])
    assert pooled.variance == pytest.approx(np.concatenate(parts).var(axis=0), abs=1e-4)


def test_a_small_class_is_in_no_summary():
    targets = np.eye(3, dtype=bool)[[0, 0, 0, 1, 1, 2]]
    assert eligible(targets, np.arange(6), np.arange(6), 3).tolist() == [0, 1, 2]
    assert eligible(targets, np.arange(6), np.arange(6), 4).tolist() == []


def signed(rng, offsets, classes_each=4):
    """Sites with skewed labels, whose samples are shifted by their own offset."""
    centres = 3 * rng.normal(size=(6, 24))
    signatures, scales = [], []
    for offset in offsets:
        labels = np.repeat(rng.permutation(6)[:classes_each], rng.integers(3, 40, classes_each))
        embeddings = centres[labels] + offset + rng.normal(size=(len(labels), 24))
        signatures.append(class_means(embeddings, np.eye(6, dtype=bool)[labels]))
        scales.append(moments(embeddings))
    return signatures, frame.pool(scales), centres


@pytest.mark.parametrize("sites", [4, 8, 30])
@pytest.mark.parametrize("quirk", [0, 1], ids=["random slices", "each site has its own quirk"])
def test_no_groups_are_found_in_noise(sites, quirk):
    split = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        signatures, scale, _ = signed(rng, quirk * rng.normal(size=(sites, 24)))
        split += find_groups(signatures, scale, rng).labels.any()
    assert split <= (sites == 4)


@settings(max_examples=6)
@given(seeds, st.integers(2, 4))
def test_true_groups_are_found_whatever_the_label_mix(seed, groups):
    rng = np.random.default_rng(seed)
    truth = np.arange(24) % groups
    signatures, scale, _ = signed(rng, 6 * np.eye(24)[truth])
    assert find_groups(signatures, scale, rng).labels.tolist() == truth.tolist()


def test_a_group_borrows_a_class_it_lacks_and_adds_its_own_offset():
    sites = [signature(a=([0, 0], 9), b=([4, 0], 9)), signature(a=([0, 10], 9))]
    unit = moments(np.array([[-1.0, -1], [1, 1]]))
    pool = MeansPool(3, unit)
    for group, site in enumerate(sites):
        pool.add(Contribution(signature=site), group)
    start = pool.prior(Contribution(), 1, share=np.inf, room=np.inf)
    assert start.means[:2].tolist() == [[0, 10], [4, 10]]
    assert start.known.tolist() == [True, True, False]


@pytest.mark.parametrize("samples", [6, 60], ids=["fewer samples than features", "more"])
def test_the_discriminant_inverts_its_covariance(samples):
    features = np.random.default_rng(0).normal(size=(samples, 10))
    labels = np.arange(samples) % 2
    fitted = Discriminant.fit(features, np.eye(2, dtype=bool)[labels], ONE_LABEL)
    residuals = features - fitted.means[labels]
    covariance = residuals.T @ residuals / (samples - 2) + fitted.floor * np.eye(10)
    inverse = (np.eye(10) - fitted.basis.T @ fitted.basis) / fitted.floor
    assert inverse @ covariance == pytest.approx(np.eye(10), abs=1e-3)
