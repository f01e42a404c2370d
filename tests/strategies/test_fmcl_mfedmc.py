"""Both papers in one strategy."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies import Bid, FMCLMFedMC, MFedMC, Round
from tests.support.data import write_signals, write_site
from tests.support.runs import run

pytestmark = pytest.mark.usefixtures("narrow")


def strategy_with(**options):
    return FMCLMFedMC({f"mfedmc.{k.replace('_', '-')}": v for k, v in options.items()})


def bid(site, modality="x", group=0, loss=1.0, impact=0.0, size=10, waited=1):
    return Bid(site, modality, group, 10, size, loss, impact, 0.0, waited)


def choices(strategy, bids, rounds):
    """Each round's chosen bids, with the waits kept as a run keeps them."""
    last_used, memory = Counter(), {}
    for number in range(1, rounds + 1):
        waiting = [replace(b, waited=number - last_used[b.site, b.modality]) for b in bids]
        chosen = strategy.select(Round(number, waiting, np.random.default_rng(number), memory))
        for each in chosen:
            last_used[each.site, each.modality] = number
        yield chosen


@pytest.mark.parametrize("settings", [{"encoder": "head", "codec": "none"}, {"codec": "int4"}])
def test_with_everything_chosen_it_is_fmcl(tmp_path, settings):
    data = write_signals(tmp_path / "data", 4, odd={"turned": True})
    settings = {"encoder": "cnn", "mfedmc.gamma": 2, "mfedmc.delta": 1} | settings
    both, fmcl = (run(data, settings, strategy=name) for name in ("fmcl-mfedmc", "fmcl"))
    assert both.summary["groups"]["acc"] == [["s0", "s2"], ["s1", "s3"]]
    for site in ("s0", "s1"):
        np.testing.assert_equal(both.weights(site), fmcl.weights(site))
    for key in ("confusion", "auc"):
        assert both.summary[key] == fmcl.summary[key]


def test_it_serves_the_group_and_the_modality_that_mfedmc_never_would():
    bids = [
        bid(f"s{site}", modality, group=site // 5, loss=site, impact=modality == "x")
        for site in range(10)
        for modality in "xy"
    ]

    def served(strategy):
        return {(b.modality, b.group) for chosen in choices(strategy, bids, 10) for b in chosen}

    assert served(MFedMC({})) == {("x", 0)}
    assert served(strategy_with()) == {("x", 0), ("x", 1), ("y", 0), ("y", 1)}


def test_a_lone_site_with_the_highest_impact_does_not_crowd_out_a_large_group():
    bids = [bid("lone", group=1, impact=9), *(bid(f"s{site}", impact=1) for site in range(5))]
    groups = [b.group for (b,) in choices(strategy_with(), bids, 12)]
    assert groups == [0, 0, 0, 1] * 3  # 1 * 4 rounds is the first to pass 2 / 3 * 5 sites


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("b", "x")),  # x leads in impact and y in size, and x has more sites to serve
        ({"sites": "highest-loss"}, ("a", "x")),
        ({"impact_weight": 0, "size_weight": 1}, ("c", "y")),
        ({"allowed": "b: y", "size_weight": 0}, ("a", "x")),
    ],
)
def test_mfedmcs_options_steer_it(options, expected):
    bids = [bid("a", loss=2, impact=1, size=20), bid("b", impact=1, size=20), bid("c", "y")]
    (chosen,) = strategy_with(**options).select(Round(1, bids, np.random.default_rng(0)))
    assert (chosen.site, chosen.modality) == expected


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.floats(0, 9), st.floats(0, 2)), min_size=2, max_size=24
    ),
    st.integers(1, 3),
    st.sampled_from([0.01, 0.2, 0.5, 1.0]),
)
def test_it_uploads_as_much_as_mfedmc_and_passes_nobody_over_for_good(drawn, gamma, delta):
    bids = [
        bid(f"s{index // 2}", "xy"[index % 2], *numbers)
        for index, numbers in enumerate(drawn[: len(drawn) // 2 * 2])
    ]
    sites = max(1, round(delta * len(bids) / 2))
    served = set()
    for chosen in choices(strategy_with(gamma=gamma, delta=delta), bids, 8 * len(bids)):
        assert list(Counter(b.site for b in chosen).values()) == [min(gamma, 2)] * sites
        served |= {(b.site, b.modality) for b in chosen}
        if len(served) == len(bids):
            return
    pytest.fail(f"only {len(served)} of {len(bids)} bids were ever taken")


def test_signatures_in_8_bits_give_fmcls_distances_in_a_quarter_of_the_bytes(tmp_path):
    data = write_signals(tmp_path / "data", 4, odd={"turned": True})
    both, fmcl = (
        run(data, strategy=name, encoder="head", rounds=0) for name in ("fmcl-mfedmc", "fmcl")
    )
    small, full = (done.state.members["s0"].contributions["acc"].signature for done in (both, fmcl))
    assert small.vectors.nbytes * 4 == full.vectors.nbytes
    distances = [np.array(done.groups["acc"]["distances"]) for done in (both, fmcl)]
    assert distances[0] == pytest.approx(distances[1], rel=0.02, abs=2e-4)


@pytest.mark.parametrize(
    ("signing", "k", "cause"),
    [
        (0, 2, "all share one group, in spite of k=2. Only 0 of its 3 sites"),
        (1, 2, "k=2 cannot be met with 1 site to group. Only 1 of its 3 sites"),
        (1, "auto", "min-class-size=8 labelled samples"),
        (3, 4, "k=4 cannot be met with 3 sites to group"),
        (2, 2, None),
    ],
)
def test_a_number_of_groups_that_cannot_be_met_is_told(tmp_path, caplog, signing, k, cause):
    for site in range(3):
        write_site(tmp_path / f"data/s{site}.npz", site, n=45 if site < signing else 18, gyro=None)
    settings = {"fmcl.k": k, "min-class-size": 8, "encoder": "head", "rounds": 0}
    done = run(tmp_path / "data", settings, strategy="fmcl")
    notes = [note["note"] for note in done.summary["notes"] if note["site"] == "(all)"]
    if cause is None:
        assert not notes and len(done.summary["groups"]["acc"]) == 2
        return
    (note,) = notes
    assert cause in note and note in caplog.text
    assert cause in (done.out / "report.html").read_text()


@pytest.mark.parametrize(("rounds", "untrained"), [(1, 3), (6, 0)])
def test_encoders_that_the_rounds_did_not_reach_are_told(two_sites, rounds, untrained):
    done = run(two_sites, {"fmcl.k": 2}, strategy="fmcl-mfedmc", rounds=rounds)
    counts = [re.search(r"untrained at (\d) of 2 sites", n["note"]) for n in done.summary["notes"]]
    assert sum(int(count[1]) for count in counts) == untrained
