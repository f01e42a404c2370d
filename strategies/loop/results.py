"""The close of a run, and the files that say how it went."""

import json
from typing import Any

import numpy as np

from fedsift import files, metrics, protocol
from fedsift.errors import RunError
from fedsift.protocol import FinalScores
from strategies.loop.enrolment import Groupings
from strategies.loop.session import Session

_HEAT_MAP_SITES = 120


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
        if not _adds_up(session, site, reply):
            session.journal.trouble(site, "was refused", "its final scores do not add up")
            del scores[site]
    if not scores:
        raise RunError("No site answered at the close. When they are back, add --resume.")
    return scores


def _adds_up(session: Session, site: str, scores: FinalScores) -> bool:
    schema = session.state.schema_
    count, classes = session.state.members[site].description.n_test, len(schema.classes)
    first = np.eye(1, classes, dtype=bool)
    one_sample = schema.labelling.confusion(first, first)
    return (
        scores.confusion.shape == one_sample.shape
        and scores.histograms.shape == (classes, 2, metrics.BINS)
        and min(scores.confusion.min(), scores.histograms.min()) >= 0
        and scores.confusion.sum() == count * one_sample.sum()
        and scores.histograms.sum() == count * classes
        and max(scores.correct, scores.alone_correct, scores.majority_correct, scores.rare) <= count
        and scores.rare_correct <= scores.rare
    )


def summarise(session: Session, scores: dict[str, FinalScores]) -> dict[str, Any]:
    """A site that missed the close is listed, with null scores, and is in no total."""
    state, traffic = session.state, session.journal.traffic

    def total(field: str) -> Any:
        return sum(getattr(each, field) for each in scores.values())

    def site(name: str) -> dict[str, Any]:
        about, own = state.members[name].description, scores.get(name)
        return {
            "n_train": about.n_train,
            "n_test": about.n_test,
            "accuracy": metrics.ratio(own.correct, about.n_test) if own else None,
            "alone_accuracy": metrics.ratio(own.alone_correct, about.n_test) if own else None,
            "bytes_up": traffic[name].up,
            "bytes_down": traffic[name].down,
        }

    tested = sum(state.members[name].description.n_test for name in scores)
    return {
        "format": files.FORMAT,
        "strategy": session.hooks.name,
        "seed": session.settings.seed,
        "rounds": state.round,
        "accuracy": metrics.ratio(total("correct"), tested),
        "macro_f1": metrics.macro_f1(total("confusion")),
        "auc": metrics.auc(total("histograms")),
        "rare_recall": metrics.ratio(total("rare_correct"), total("rare")),
        "majority_accuracy": metrics.ratio(total("majority_correct"), tested),
        "alone_accuracy": metrics.ratio(total("alone_correct"), tested),
        "bytes_up": sum(each.up for each in traffic.values()),
        "bytes_down": sum(each.down for each in traffic.values()),
        "groups": {name: part.groups() for name, part in state.parts.items()},
        "sites": {name: site(name) for name in sorted(state.members)},
        "classes": state.schema_.classes,
        "confusion": total("confusion").tolist(),
    }


def save_groupings(session: Session, groupings: Groupings) -> None:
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
        "strategy": session.hooks.name,
        "sites": len(session.state.members),
        "modalities": modalities,
    }
    files.write(session.journal.out / "groups.json", json.dumps(about))
