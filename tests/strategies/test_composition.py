"""Groupings, selections and recipes as parts of one strategy."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedMedian

import strategies as s
from fedsift.common.references import reference_to
from fedsift.errors import UserError
from server_app.catalogue import configure
from tests.support.data import write_signals
from tests.support.runs import ROOT, cli, run

pytestmark = pytest.mark.usefixtures("narrow")

GROUPINGS = {s.FMCL: "classes", s.PACFL: "subspace", s.FECFL: "mean", None: "none"}
SELECTIONS = [s.MFedMC, s.WithinGroups, s.RandomSelection, None]
RECIPES = [s.FedProx, s.Scaffold, s.Ditto, None]
OPTIONS = {
    **{"fmcl.k": 2, "pacfl.k": 2, "fecfl.k": 2, "pacfl.rank": 2, "fmcl.alpha": 3},
    **{"mfedmc.delta": 0.5, "mfedmc.gamma": 2, "random.fraction": 0.5},
    **{"fedprox.mu": 7, "ditto.pull": 5},
}


def composed(*parts, **attributes):
    parents = tuple(part for part in parts if part) or (s.Strategy,)
    return type("Mine", parents, {"__module__": __name__, **attributes})


def test_every_combination_has_each_parts_options_signature_and_recipe():
    for grouping, signature in GROUPINGS.items():
        for selection in SELECTIONS:
            for recipe in RECIPES:
                kind = composed(grouping, selection, recipe)
                strategy = configure(OPTIONS | {"strategy": reference_to(kind)})
                terms = strategy.run_terms()
                assert terms.plan.signature == signature
                assert terms.plan.upload == ("on-collect" if selection else "with-offer")
                assert kind.Recipe is (recipe or s.Strategy).Recipe
                for part in filter(None, (grouping, selection, recipe)):
                    assert vars(part(OPTIONS).options).items() <= vars(strategy.options).items()


@pytest.mark.parametrize(
    "parts",
    [
        (s.FMCL, s.MFedMC, s.FedProx),
        (s.PACFL, s.WithinGroups, s.Scaffold),
        (s.Ditto, s.RandomSelection, s.FECFL),
    ],
    ids=lambda parts: " ".join(part.name for part in parts),
)
def test_each_part_does_its_work_in_a_run(parts, tmp_path):
    data = write_signals(tmp_path / "data", 4, odd={"turned": True})
    plain = [part for part in parts if part not in RECIPES]
    done, without_recipe = (
        run(data, OPTIONS, strategy=reference_to(composed(*used)), encoder="head", rounds=3)
        for used in (parts, plain)
    )
    assert done.summary["groups"]["acc"] == [["s0", "s2"], ["s1", "s3"]]
    for entry in done.history[1:-1]:
        assert len({site for sites in entry["uploads"].values() for site in sites}) == 2
    assert not np.array_equal(done.weights("s0")["weight"], without_recipe.weights("s0")["weight"])


def test_a_composed_strategy_has_options_of_its_own_and_its_key_comes_first():
    class Mine(s.FMCL, s.MFedMC):
        class Options(s.BaseOptions):
            extra: int = s.setting(1, "")

    options = Mine({"mine.extra": 4, "fmcl.k": 2, "mine.gamma": 3, "mfedmc.gamma": 2}).options
    assert (options.extra, options.k, options.gamma) == (4, 2, 3)


def test_a_strategys_own_option_does_not_take_over_a_parts():
    class Options(s.BaseOptions):
        beta: float = s.setting(0.2, "")

    with pytest.raises(UserError, match="two options named 'beta'"):
        composed(s.FMCL, s.FedProx, Options=Options)


def test_a_recipes_half_at_the_coordinator_works_on_either_side_of_an_aggregation(two_sites):
    first, second, without = (
        run(two_sites, strategy=reference_to(composed(*parts)), encoder="head").weights("s0")
        for parts in [(s.FedAdam, s.Scaffold), (s.Scaffold, s.FedAdam), (s.FedAdam,)]
    )
    np.testing.assert_equal(first, second)
    assert not np.array_equal(first["weight"], without["weight"])


def test_recipes_with_different_hooks_are_joined():
    recipe = composed(s.FedProx, s.FedBN).Recipe
    assert recipe.train is s.FedProx.Recipe.train
    assert recipe.private_layers is s.FedBN.Recipe.private_layers
    assert reference_to(recipe) == f"{__name__}:Mine.Recipe"


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ((s.FedProx, s.Ditto), "two `train` hooks"),
        ((s.FMCL, s.IFCA), "two options named 'k'"),
        ((s.FMCL, FedMedian), "Derive it from strategies.FlowerAggregation"),
        ((FedMedian, s.FMCL), "Derive it from strategies.FlowerAggregation"),
    ],
)
def test_parts_that_would_hide_each_other_are_refused(parts, cause):
    with pytest.raises(UserError, match=cause):
        composed(*parts)


def test_the_example_runs_from_a_study_with_its_parts_keys(capsys, two_sites, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    assert cli(capsys, "init", "study", "--data", two_sites, "--strategy", "parts:Mine")[0] == 0
    settings = ["--set=pacfl.k=2", "--set=fedprox.mu=1", "--set=encoder=head", "--rounds=1"]
    source = (ROOT / "docs/examples/parts.py").read_text()
    assert source in (ROOT / "docs/strategies.md").read_text()
    status, _, log = cli(capsys, "run", "study", *settings)
    assert status == 0 and "K = 2 was set" in log
