"""The summary of a run in which the coordinator learns nothing of any one site."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fedsift.common import files
from fedsift.common.records import Record
from fedsift.maths import metrics
from fedsift.privacy import accounting
from fedsift.protocol import Description, FinalScores
from fedsift.values import Privacy
from strategies.loop import results
from strategies.sift.summed.exact import Exact
from strategies.sift.summed.noisy import Noisy
from strategies.sift.summed.summing import Adder


class Scorecard(Record):
    """Left in a simulated site's store, which lies in the output folder. It is in no message."""

    counts: dict[str, int]
    scores: FinalScores


def summarise(strategy: str, adder: Adder) -> dict[str, Any]:
    state, course, progress = adder.state, adder.course, adder.progress
    sites = {name: member.description for name, member in sorted(state.members.items())}
    cards = {}
    for name in (name for name in progress.served if sites[name].peers):
        with suppress(OSError, files.DamagedError):
            path = adder.journal.out / "sites" / files.folder_name(name) / "scorecard"
            cards[name] = files.load(path, Scorecard)
    sites |= {name: sites[name].but(**card.counts) for name, card in cards.items()}
    scores = {name: card.scores for name, card in cards.items()}
    scored = results.scored(state.schema_, sites, scores, adder.journal.traffic)
    for name in sites.keys() - cards.keys():
        scored["sites"][name] |= {"n_train": None, "n_test": None}
    rho, source = 0.0, "sites' stores" if cards else "secure sum"
    if isinstance(course, Noisy):
        rho = sum(map(course.rho, course.stages))
        if not cards:
            scored["accuracy"], source = course.accuracy(), "shared model"
    elif isinstance(course, Exact) and not cards:
        scored |= _from_total(*course.scores())
    last = progress.counted[course.stages.index("scatter") + isinstance(course, Exact)]
    return {
        "strategy": strategy,
        "seed": adder.settings.seed,
        "rounds": 0,
        **scored,
        "groups": {
            m: [[n for n in sites if m in sites[n].modalities]] for m in state.schema_.modalities
        },
        "notes": [{"site": site, "note": note} for site, note in _notes(adder, last)],
        "left_out": adder.link.left_out(state.members),
        "privacy": spent(course.privacy, rho, sites.values())
        | {"contributors": len(last), "scores_from": source},
    }


def spent(privacy: Privacy, rho: float, sites: Iterable[Description]) -> dict[str, Any]:
    units = sorted({"group" if site.grouped else "sample" for site in sites})
    return {
        "epsilon": privacy.epsilon and round(accounting.epsilon_of(rho, privacy.delta), 6),
        "delta": privacy.epsilon and privacy.delta,
        "secure_sum": privacy.secure_sum,
        "unit": privacy.epsilon and " or ".join(units),
    }


def _from_total(total: FinalScores, tested: int, comparable: int) -> dict[str, Any]:
    """No site's share of the gain is known, so its interval is the widest that the totals allow."""
    return {
        "accuracy": metrics.ratio(total.correct, tested),
        "macro_f1": metrics.macro_f1(total.confusion),
        "auc": metrics.auc(total.histograms),
        "rare_recall": metrics.ratio(total.rare_correct, total.rare),
        "majority_accuracy": metrics.ratio(total.majority_correct, comparable),
        "alone_accuracy": metrics.ratio(total.alone_correct, comparable),
        "gain_interval": results.gain_interval([(total, tested)] * (tested == comparable)),
        "confusion": total.confusion.tolist(),
    }


def _notes(adder: Adder, counted: list[str]) -> Iterator[tuple[str, str]]:
    course = adder.course
    why = "noise hides it" if course.privacy.epsilon else "too few sites or samples have it"
    for name in sorted(course.schema.modalities.keys() - course.pooled(course.found).keys()):
        yield "(all)", f"the sums say nothing of {name!r}, since {why}; each site learns it alone"
    for name, member in sorted(adder.state.members.items()):
        if name not in adder.progress.served:
            yield name, "it was away, and gets its model if the run is resumed"
        elif name not in counted:
            yield (
                name,
                "it has the model, but is not in the sums: it "
                + (
                    "dropped out, or asks for more peers"
                    if member.description.contributes
                    else "came late, has no labels, or has too little epsilon left"
                ),
            )
