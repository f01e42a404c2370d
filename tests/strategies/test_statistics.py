"""A statistic is written once, and works under every aggregator and scheduler."""

from collections import Counter

import numpy as np
import pytest

from fedsift.common import files
from fedsift.common.references import reference_to
from fedsift.errors import UserError
from fedsift.schema import tables
from strategies import FedAvg, Field, Sift, Statistic
from tests.support.runs import ROOT, run
from tests.support.sheets import ward, wards
from tests.support.visits import Fleet

pytestmark = pytest.mark.usefixtures("narrow")
COUNTING = "categories:Counting"
JOBS = ["farmer", "driver", "clerk"]
NOISE = {"epsilon": 30, "classes": "septic,stable"}


@pytest.fixture(autouse=True)
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/examples")


@pytest.fixture
def sites():
    shares = {"a": [0.6, 0.3, 0.1], "b": [0.2, 0.2, 0.6], "c": [0.5, 0.5, 0]}
    by_name = {}
    for seed, (name, share) in enumerate(shares.items()):
        by_name[name] = ward(seed, 400, job=np.random.default_rng(seed).choice(JOBS, 400, p=share))
    wards(**by_name)
    return by_name


def true_counts(tables_, bucketed=False):
    jobs = Counter(job for table in tables_ for job in table[table.split == "train"].job)
    return {f"job == {tables.bucket(job) if bucketed else job}": n for job, n in jobs.items()}


def visited(*order, **settings):
    fleet = Fleet("wards", **{"strategy": COUNTING} | settings)
    fleet.visit(*order, allow_code=True)
    return fleet


def test_the_example_is_small_and_stands_in_the_docs():
    source = (ROOT / "docs/examples/categories.py").read_text()
    assert len(source.splitlines()) < 50
    assert source.partition('"""\n\n')[2] in (ROOT / "docs/strategies.md").read_text()


@pytest.mark.parametrize("masked", [False, True])
def test_it_is_exact_in_a_plain_run_and_under_masks(sites, masked):
    summary = run("wards", strategy=COUNTING, rounds=0, secure_sum=masked).summary
    assert summary["categories"] == true_counts(sites.values())


@pytest.mark.parametrize("masked", [False, True])
def test_under_noise_it_is_near_and_within_the_studys_epsilon(sites, masked):
    done = run("wards", strategy=COUNTING, rounds=0, secure_sum=masked, **NOISE)
    expected = true_counts(sites.values(), bucketed=True)
    assert done.summary["categories"] == pytest.approx(expected, abs=10)
    assert done.summary["categories"] != expected
    (spent,) = files.read_json(done.out / "sites/a/privacy.json")["rho"].values()
    assert spent["categories"] > 0 and done.summary["privacy"]["epsilon"] <= NOISE["epsilon"]


def test_visits_keep_it_current_and_an_erasure_takes_a_site_out(sites):
    fleet = visited(*"abcabc")  # the frame is revised on the way
    assert not fleet.summary["notes"]
    assert fleet.summary["categories"] == true_counts(sites.values())
    sites["b"] = sites["b"].assign(job=sites["b"].job.replace("farmer", "driver"))
    wards(b=sites["b"])
    fleet.visit(*"bacb", allow_code=True)
    assert fleet.summary["categories"] == true_counts(sites.values())
    fleet.erase("c")
    fleet.visit(*"abab", allow_code=True)
    assert fleet.summary["categories"] == true_counts([sites["a"], sites["b"]])


def test_visits_under_noise_draw_it_once(sites):
    fleet = visited(*"abc", **NOISE)
    counts = fleet.summary["categories"]
    assert counts == pytest.approx(true_counts(sites.values(), bucketed=True), abs=10)
    fleet.visit(*"abc", allow_code=True)
    assert fleet.summary["categories"] == counts
    assert fleet.summary["privacy"]["epsilon"] <= NOISE["epsilon"]


def test_the_owners_policy_holds_for_it(sites):
    sites["a"].loc[0, "job"] = "submariner"
    wards(a=sites["a"])
    owners = [{}, {"private": "table"}]
    counts = run("wards", strategy=COUNTING, rounds=0, owners=owners).summary["categories"]
    expected = true_counts([sites["a"], sites["c"]])
    del expected["job == submariner"]
    assert counts == pytest.approx(expected, abs=1)  # that one counts as the usual category
    with pytest.raises(UserError, match=r"CategoryCounts'. To agree, set allow-code"):
        run("wards", strategy=COUNTING, rounds=0, owners=[{"allow-code": False}])


class ClassCounts(Statistic):
    name = "class counts"

    def fields(self, totals):
        return {("", "counts"): Field((len(totals.schema.classes),), bound=1)}

    def compute(self, site, totals):
        return {("", "counts"): site.weights @ site.samples.targets(totals.schema.classes)}

    def report(self, totals):
        return {"class_counts": totals[self.name]["", "counts"]}


def with_one(statistic):
    return reference_to(type("WithOne", (Sift,), {"extra_statistics": (statistic,)}))


@pytest.mark.parametrize("masked", [False, True])
def test_a_class_that_is_too_small_is_in_no_statistic(sites, masked):
    sites["a"].loc[:1, "label"] = "gangrene"
    wards(a=sites["a"])
    done = run("wards", strategy=with_one(ClassCounts), rounds=0, secure_sum=masked)
    assert done.summary["classes"][0] == "gangrene"
    assert done.summary["class_counts"][0] == 0 and sum(done.summary["class_counts"]) == 3 * 280 - 2
    assert (
        '"statistic": "class counts"'
        in next(done.out.glob("sites/a/runs/*/sent.jsonl")).read_text()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "sizes"}, "are named 'sizes'"),
        ({"report": lambda *_: {"classes": 1}}, "reports 'classes', which the summary has"),
    ],
)
def test_a_name_that_is_taken_is_refused(sites, change, message):
    with pytest.raises(UserError, match=message):
        run(
            "wards",
            strategy=with_one(type("Taken", (ClassCounts,), change)),
            rounds=0,
            secure_sum=True,
        )


class Step(Statistic):
    """Each site adds one more than the last total."""

    def fields(self, totals):
        return {("", "x"): Field((1,), step=1.0)}

    def compute(self, site, totals):
        earlier = [arrays["", "x"] for name, arrays in totals.arrays.items() if "step" in name]
        return {("", "x"): earlier[-1] + 1 if earlier else np.ones(1)}

    def report(self, totals):
        return {self.name: totals[self.name]["", "x"].item()}


def with_steps(base, count):
    steps = [type(f"Step{n}", (Step,), {"name": f"step {n}"}) for n in range(count)]
    return reference_to(type("Stepping", (base,), {"extra_statistics": tuple(steps)}))


@pytest.mark.parametrize(("base", "masked"), [(Sift, False), (Sift, True), (FedAvg, False)])
def test_ten_statistics_in_a_row_each_build_on_the_last_total(sites, base, masked):
    summary = run("wards", strategy=with_steps(base, 10), rounds=0, secure_sum=masked).summary
    assert [summary["step 0"], summary["step 1"]] == [3, 12]
    assert summary["step 9"] == sum(3**power for power in range(1, 11))


def test_noise_refuses_a_statistic_without_a_bound(sites):
    with pytest.raises(UserError, match="no bound is stated"):
        run("wards", strategy=with_steps(Sift, 1), rounds=0, **NOISE)
