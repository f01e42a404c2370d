"""The one writer of a coordinator's outputs: the summary, the groups, the model and the report."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedsift.common import files, words
from fedsift.errors import UserError
from fedsift.inference import validation
from fedsift.maths import metrics
from fedsift.models.findings import Effects
from fedsift.models.model import Model
from fedsift.privacy import accounting
from fedsift.report import write_report
from fedsift.report.outputs import Run
from fedsift.scores.patients import PatientTable
from fedsift.scores.sheet import ScoreSheet
from fedsift.storage.checkpoint import Traffic
from fedsift.storage.models import save_model
from fedsift.values import FinalScores, Privacy, Profile, Schema, Terms
from strategies.rounds.placing import Groupings
from strategies.scores import design_effect, gain_interval, score_entries

_HEAT_MAP_SITES = 120
_CURVED_SITES = 40
"""With more sites, the summary has no curves or subgroups for each."""


@dataclass(frozen=True)
class Outcome:
    """How a run or a standing federation stands, whichever scheduler it has."""

    strategy: str
    seed: int
    rounds: int
    schema: Schema
    profiles: Mapping[str, Profile]
    scores: Mapping[str, FinalScores]
    """A site without scores is listed, with nulls, and is in no total."""
    traffic: Mapping[str, Traffic]
    groups: Mapping[str, list[list[str]]]
    notes: Sequence[tuple[str, str]]
    """Each with the site that it is about."""
    left_out: list[dict[str, str]]
    reported: Mapping[str, Any]
    """What the statistics add to the summary. Scores that the sites gave themselves come first."""
    terms: Terms
    rho: float
    """The most privacy that any site has spent."""
    effects: Effects | None = None
    class_counts: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """For each site, its training samples of the classes that it has told of."""
    privacy_details: Mapping[str, Any] = field(default_factory=dict)
    site_details: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    """What only one scheduler knows: of the privacy, of each site, and of the whole."""


def summary_of(outcome: Outcome) -> dict[str, Any]:
    terms = outcome.terms
    sheet = ScoreSheet(outcome.schema, terms)
    scores = _overall_scores(outcome, sheet)
    summary = {
        "format": files.FORMAT,
        "strategy": outcome.strategy,
        "seed": outcome.seed,
        "rounds": outcome.rounds,
        "task": terms.reading.task or "classification",
        **scores,
        "bytes_up": sum(traffic.up for traffic in outcome.traffic.values()),
        "bytes_down": sum(traffic.down for traffic in outcome.traffic.values()),
        "sites": {name: _site_entry(outcome, name, sheet) for name in sorted(outcome.profiles)},
        "classes": [] if terms.reading.task else outcome.schema.classes,
        "groups": outcome.groups,
        "notes": [{"site": site, "note": note} for site, note in outcome.notes],
        "left_out": outcome.left_out,
        **outcome.details,
    }
    if terms.privacy:
        summary["privacy"] = _privacy_entry(outcome, terms.privacy)
    if terms.validated:
        summary["validated"] = validation.model_in(terms).digest
    elif not (terms.noised or terms.reading.task == "anomaly") and (patients := _patients(outcome)):
        summary["patients"] = patients
    if outcome.effects:
        summary["effects"] = outcome.effects.model_dump()
    if taken := outcome.reported.keys() & summary.keys() - scores.keys():
        raise UserError(f"A statistic reports '{min(taken)}', which the summary has. Rename that.")
    summary |= {key: entry for key, entry in outcome.reported.items() if key != "outcome"}
    if outcome.scores:
        summary |= scores
    return summary


def write_summary(out: Path, summary: Mapping[str, Any]) -> None:
    files.write_json(out / "summary.json", summary)
    write_report(out)


def write_model(out: Path, model: Model | None, summary: Mapping[str, Any]) -> None:
    """Save the shared model with its card, or remove an earlier one if there is none now."""
    if model is None:
        shutil.rmtree(out / "model", ignore_errors=True)
        return
    privacy = summary.get("privacy", {})
    sites = privacy.get("contributors", len(summary["sites"]))
    remarks = [words.shared_model(summary["strategy"], sites)]
    if "standing" not in summary:  # whose scores change while the model stays
        remarks += _results_in_words(summary)
    if privacy:
        remarks.append(words.privacy(privacy))
    save_model(model, out / "model", remarks)


def _results_in_words(summary: Mapping[str, Any]) -> list[str]:
    sentences = [Run(dict(summary), [], {"strategy": summary["strategy"]}).headline()]
    sites = summary["sites"].values()
    if "privacy" not in summary:
        trained, tested = (sum(site[key] for site in sites) for key in ("n_train", "n_test"))
        sentences.insert(
            0, f"They had {trained} labelled samples to train on, and {tested} to test on."
        )
    return sentences


def write_groups(out: Path, strategy: str, members: int, groupings: Groupings) -> None:
    """For the report: why each K, and the distances between an even sample of sites."""
    modalities = {}
    for name, (sites, grouping) in groupings.items():
        labels = np.asarray(grouping.labels)
        order = np.argsort(labels, kind="stable")
        shown = order[np.linspace(0, len(order) - 1, min(len(order), _HEAT_MAP_SITES)).astype(int)]
        distances = None
        if grouping.distances is not None:
            distances = grouping.distances[np.ix_(shown, shown)].astype("f8").round(5).tolist()
        modalities[name] = {
            "reason": grouping.reason,
            "sizes": np.bincount(labels).tolist(),
            "sites": [sites[index] for index in shown],
            "labels": labels[shown].tolist(),
            "distances": distances,
        }
    content = {"strategy": strategy, "sites": members, "modalities": modalities}
    files.write(out / "groups.json", json.dumps({"format": files.FORMAT, **content}))


def _overall_scores(outcome: Outcome, sheet: ScoreSheet) -> dict[str, Any]:
    """Over all sites' test samples. A site with no labels to train on is in neither baseline."""
    profiles, schema = outcome.profiles, outcome.schema
    sheets = [scores.sums for scores in outcome.scores.values() if scores.sums is not None]
    sums = np.sum(sheets, axis=0) if sheets else None
    counted = {} if outcome.terms.reading.task else outcome.scores
    scored = [(scores, profiles[name].n_test) for name, scores in counted.items()]
    comparable = [
        (scores, profiles[name].n_test)
        for name, scores in counted.items()
        if profiles[name].n_train
    ]
    nothing = np.zeros((0, len(schema.classes)), bool)
    totals: dict[str, Any] = {
        **dict.fromkeys(
            ("correct", "alone_correct", "majority_correct", "rare", "rare_correct"), 0
        ),
        "confusion": schema.labelling.confusion(nothing, nothing),
        "histograms": metrics.histograms(nothing, nothing),
    }
    if all(scores.alone_histograms is not None for scores, _ in scored):  # stored ones may lack it
        totals |= {"loss": 0.0, "alone_loss": 0.0, "alone_histograms": totals["histograms"]}
    for scores, _ in scored:
        totals = {key: total + getattr(scores, key) for key, total in totals.items()}
    total = FinalScores.model_construct(**totals, sums=sums, design_effect=design_effect(scored))
    entries = score_entries(
        total,
        tested=sum(count for _, count in scored),
        comparable=sum(count for _, count in comparable),
    )
    return entries | {
        "gain_interval": gain_interval(comparable),
        "design_effect": total.design_effect,
        **sheet.entries(total),
    }


def _site_entry(outcome: Outcome, name: str, sheet: ScoreSheet) -> dict[str, Any]:
    profile, traffic = outcome.profiles[name], outcome.traffic[name]
    scores = outcome.scores.get(name)
    is_hidden = outcome.terms.privacy is not None and scores is None
    measured = sheet.entries(scores, len(outcome.profiles) <= _CURVED_SITES) if scores else {}
    if outcome.terms.reading.task:
        scores = None  # it has no counts of classes
    entry: dict[str, Any] = {
        "n_train": None if is_hidden else profile.n_train,
        "n_test": None if is_hidden else profile.n_test,
        "accuracy": metrics.ratio(scores.correct, profile.n_test) if scores else None,
        "alone_accuracy": None,
        "bytes_up": traffic.up,
        "bytes_down": traffic.down,
        "gain_interval": None,
    }
    if scores and profile.n_train:
        entry["alone_accuracy"] = metrics.ratio(scores.alone_correct, profile.n_test)
        entry["gain_interval"] = gain_interval([(scores, profile.n_test)])
    if profile.n_unlabelled:
        entry["n_unlabelled"] = profile.n_unlabelled
    return entry | measured | dict(outcome.site_details.get(name, {}))


def _patients(outcome: Outcome) -> dict[str, Any] | None:
    """The table of the training patients. Under a secure sum it has only the totals."""
    schema, reading = outcome.schema, outcome.terms.reading
    sites = {} if outcome.terms.privacy else outcome.profiles
    table = PatientTable.of(schema, sites, reading.fewest("table"))
    if table is None:
        return None
    title = next(iter(reading.label_column), "label").casefold()
    if scales := outcome.reported.get("outcome"):
        table.add_outcome(title, reading.task, scales)
    elif sites:
        table.add_classes(title, schema.classes, outcome.class_counts)
    return table.entry()


def _privacy_entry(outcome: Outcome, privacy: Privacy) -> dict[str, Any]:
    entry = {"epsilon": None, "delta": None, "secure_sum": privacy.secure_sum, "unit": None}
    if not privacy.epsilon:
        return {**entry, **outcome.privacy_details}
    units = {"group" if site.grouped else "sample" for site in outcome.profiles.values()}
    return {
        **entry,
        "epsilon": round(accounting.epsilon_of(outcome.rho, privacy.delta), 6),
        "delta": privacy.delta,
        "unit": " or ".join(sorted(units)),
        **outcome.privacy_details,
    }
