"""The close of a run, and the files that say how it went."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedsift import protocol
from fedsift.common import files, words
from fedsift.common.records import Record
from fedsift.errors import RunError
from fedsift.maths import intervals, metrics
from fedsift.models.familiar import Familiar
from fedsift.models.fusion import Linear
from fedsift.models.model import Model
from fedsift.protocol import Description, FinalScores
from fedsift.values import Schema
from strategies.loop.enrolment import Groupings
from strategies.loop.notes import notes
from strategies.loop.session import Session
from strategies.loop.state import Traffic
from strategies.recipe import Recipe, recipe_of

_HEAT_MAP_SITES = 120


class Closing(Record):
    """The scores of a close, so that closing again need ask only those who missed it."""

    run: str
    round: int
    scores: dict[str, FinalScores]


def earlier_scores(session: Session) -> dict[str, FinalScores]:
    state, path = session.state, session.journal.out / "closing"
    with suppress(FileNotFoundError, files.DamagedError):
        closing = files.load(path, Closing)
        return closing.scores if (closing.run, closing.round) == (state.run, state.round) else {}
    return {}


def close(session: Session) -> dict[str, FinalScores]:
    state, steps = session.state, {}
    for site in session.enrolled():
        if not session.budgets.can_close(site, state.members[site]):
            session.journal.trouble(site, "dropped out", "restarts have used up its budget")
            continue
        _, down = session.budgets.left(site, state.members[site], closing=True)
        step = session.step(protocol.Close, site, state.round)
        steps[site] = session.with_deliveries(step, site, down)
    largest = dict.fromkeys(steps, session.budgets.final_scores)
    scores = session.link.ask(steps, FinalScores, largest, session.settings.deadline)
    for site, reply in list(scores.items()):
        if not adds_up(state.schema_, state.members[site].description, reply):
            session.journal.trouble(site, "was refused", "its final scores do not add up")
            del scores[site]
    if not (scores := earlier_scores(session) | scores):
        raise RunError("No site answered at the close. When they are back, add --resume.")
    closing = Closing(run=state.run, round=state.round, scores=scores)
    files.save(session.journal.out / "closing", closing)
    return scores


def adds_up(schema: Schema, site: Description, scores: FinalScores) -> bool:
    count, classes = site.n_test, len(schema.classes)
    first = np.eye(1, classes, dtype=bool)
    lead, most = (
        scores.correct - scores.alone_correct,
        min(scores.correct, count - scores.alone_correct),
    )
    one_sample = schema.labelling.confusion(first, first)
    return (
        scores.confusion.shape == one_sample.shape
        and scores.histograms.shape == (classes, 2, metrics.BINS)
        and min(scores.confusion.min(), scores.histograms.min()) >= 0
        and scores.confusion.sum() == count * one_sample.sum()
        and scores.histograms.sum() == count * classes
        and max(scores.correct, scores.alone_correct, scores.majority_correct, scores.rare) <= count
        and scores.rare_correct <= scores.rare
        and (scores.gained is None or max(lead, 0) <= scores.gained <= most)
    )


def summarise(session: Session, scores: dict[str, FinalScores]) -> dict[str, Any]:
    state, traffic = session.state, session.journal.traffic
    sites = {name: member.description for name, member in state.members.items()}
    return {
        "format": files.FORMAT,
        "strategy": session.hooks.name,
        "seed": session.settings.seed,
        "rounds": state.round,
        **scored(state.schema_, sites, scores, traffic),
        "groups": {name: part.groups() for name, part in state.parts.items()},
        "notes": [
            {"site": name, "note": note}
            for name, site in sorted(sites.items())
            for note in [*notes(state.schema_, state.plan, site), *state.members[name].notes]
        ],
        "left_out": session.link.left_out(state.members),
    }


def scored(
    schema: Schema,
    sites: Mapping[str, Description],
    scores: Mapping[str, FinalScores],
    traffic: Mapping[str, Traffic],
) -> dict[str, Any]:
    """A site without scores is listed, with nulls, and is in no total.

    One with no labels to train on is in neither baseline, since it has none.
    """
    none = np.zeros((0, len(schema.classes)), bool)

    def total(field: str, start: Any = 0) -> Any:
        return sum((getattr(each, field) for each in scores.values()), start)

    def site(name: str) -> dict[str, Any]:
        about, own = sites[name], scores.get(name)
        return {
            "n_train": about.n_train,
            "n_test": about.n_test,
            "accuracy": metrics.ratio(own.correct, about.n_test) if own else None,
            "alone_accuracy": metrics.ratio(own.alone_correct, about.n_test)
            if own and about.n_train
            else None,
            "bytes_up": traffic[name].up,
            "bytes_down": traffic[name].down,
            "gain_interval": gain_interval([(own, about.n_test)] if own and about.n_train else []),
        } | ({"n_unlabelled": about.n_unlabelled} if about.n_unlabelled else {})

    tested = sum(sites[name].n_test for name in scores)
    comparable = sum(sites[name].n_test for name in scores if sites[name].n_train)
    confusion = total("confusion", schema.labelling.confusion(none, none))
    return {
        "accuracy": metrics.ratio(total("correct"), tested),
        "macro_f1": metrics.macro_f1(confusion),
        "auc": metrics.auc(total("histograms", metrics.histograms(none, none))),
        "rare_recall": metrics.ratio(total("rare_correct"), total("rare")),
        "majority_accuracy": metrics.ratio(total("majority_correct"), comparable),
        "alone_accuracy": metrics.ratio(total("alone_correct"), comparable),
        "gain_interval": gain_interval(
            [(each, sites[name].n_test) for name, each in scores.items() if sites[name].n_train]
        ),
        "design_effect": _design_effect([(each, sites[n].n_test) for n, each in scores.items()]),
        "bytes_up": sum(each.up for each in traffic.values()),
        "bytes_down": sum(each.down for each in traffic.values()),
        "sites": {name: site(name) for name in sorted(sites)},
        "classes": schema.classes,
        "confusion": confusion.tolist(),
    }


def gain_interval(sites: Sequence[tuple[FinalScores, int]]) -> intervals.Interval | None:
    """Over these sites' test samples together, from each one's scores and their number."""
    if not (tested := sum(count for _, count in sites)):
        return None
    right, alone = sum(s.correct for s, _ in sites), sum(s.alone_correct for s, _ in sites)
    each = [min(s.correct, n - s.alone_correct) if s.gained is None else s.gained for s, n in sites]
    return intervals.gain(tested, right, alone, sum(each), _design_effect(sites))


def _design_effect(sites: Sequence[tuple[FinalScores, int]]) -> float:
    weighted = sum(scores.design_effect * count for scores, count in sites)
    return max(weighted / max(sum(count for _, count in sites), 1), 1.0)


def save_shared_model(session: Session) -> None:
    """There is none if sites share nothing, or keep some layers to themselves."""
    state, plan = session.state, session.state.plan
    if plan.upload == "never" or type(recipe_of(plan)).private_layers is not Recipe.private_layers:
        return
    schema = state.schema_
    largest = {
        name: Counter(part.members.values()).most_common(1) for name, part in state.parts.items()
    }
    used = 1 if plan.joint and state.round >= plan.joint_from else len(schema.modalities)
    plain = Model(
        schema_=schema,
        plan=plan,
        reading=session.describe.reading,
        round=state.round,
        modalities=sorted(schema.modalities),
        scales=state.scales,
        weights={
            name: state.parts[name].weights(top[0][0] if top else 0)
            for name, top in largest.items()
        },
        experts={},
        fusion=Linear.plain(used, len(schema.classes), schema.labelling),
    )
    model = session.hooks.shared_model(state, plain)
    if not model.familiar:
        nothing, no_sides = model.no_samples(), np.zeros((0, 1), bool)
        familiar = {m: Familiar.without_sums(nothing, m, no_sides, True) for m in model.modalities}
        model = model.but(familiar=familiar)
    model.save(
        session.journal.out / "model", [words.shared_model(session.hooks.name, len(state.members))]
    )


def save_groupings(out: Path, strategy: str, members: int, groupings: Groupings) -> None:
    """For the report: why each K, and the distances between an even sample of sites."""
    modalities = {}
    for name, (sites, grouping) in groupings.items():
        labels = np.asarray(grouping.labels)
        order = np.argsort(labels, kind="stable")
        shown = order[np.linspace(0, len(order) - 1, min(len(order), _HEAT_MAP_SITES)).astype(int)]
        distances = grouping.distances
        modalities[name] = {
            "reason": grouping.reason,
            "sizes": np.bincount(labels).tolist(),
            "sites": [sites[index] for index in shown],
            "labels": labels[shown].tolist(),
            "distances": None
            if distances is None
            else distances[np.ix_(shown, shown)].astype("f8").round(5).tolist(),
        }
    about = {
        "format": files.FORMAT,
        "strategy": strategy,
        "sites": members,
        "modalities": modalities,
    }
    files.write(out / "groups.json", json.dumps(about))
