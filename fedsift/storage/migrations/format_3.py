"""From format 3 to format 4, which parted stored records from messages.

`stores.py` has the files of a site's store that also changed their names.
"""

import hashlib

from fedsift.config.policy import privacy_of
from fedsift.config.settings import Settings
from fedsift.data.federation import reading_of
from fedsift.storage.formats import Content
from fedsift.storage.migrations import format_3_values as values
from fedsift.storage.migrations.format_3_models import model
from fedsift.storage.migrations.format_3_values import renamed


def _checkpoint(old: Content) -> Content:
    settings = Settings.of(old["config"])
    study = {
        "strategy": settings.strategy,
        "rounds": 0 if settings.guarded else settings.most_rounds,
        "privacy": privacy_of(settings),
    }
    summing = old.get("summing", {})
    new = renamed(old, plan=None, rules=None, summing=None, advice=None)
    new["hyperparameters"] = values.hyperparameters(old.get("advice", {}))
    new["terms"] = values.terms(old["plan"], reading_of(settings, old.get("rules", 0)), study)
    new["members"] = {
        name: _member(member, summing.get("held", {}).get(name, 0))
        for name, member in old.get("members", {}).items()
    }
    new["parts"] = {
        name: renamed(part, name=None, bits=None, head_starts=None)
        for name, part in old.get("parts", {}).items()
    }
    if settings.strategy == "fedadam":
        for part in new["parts"].values():
            part["memory"] = {"flower": _adam_moments(part.get("memory", {}))}
    new["served"] = summing.get("served", [])
    new["sums"] = renamed(summing, held=None, served=None)

    current = summing.get("current", {})
    is_masking = current.get("envelopes") and not current.get("survivors")
    if settings.guarded and settings.epsilon == "none":
        results = values.results_in(summing.get("totals", []), old["schema_"])
        is_enrolled = any(member.get("generation") for member in old["members"].values())
        is_masking = is_masking or (is_enrolled and len(results) < 2)
    if is_masking:
        # Some sites have masked a vector under the old terms or fields, and must not mask another.
        # So the exchange is repeated, as a run of its own.
        new["run"] = hashlib.sha256(old["run"].encode()).hexdigest()[:16]
        new["sums"] = {"sites": summing["sites"]}
        new["served"] = []
        for member in new["members"].values():
            member["totals_held"] = 0
    return new


def _adam_moments(by_group: Content) -> Content:
    """From each array's pair of moments to the attributes of Flower's FedAdam."""
    return {
        group: {
            "m_t": {name: first for name, (first, _) in moments.items()},
            "v_t": {name: second for name, (_, second) in moments.items()},
        }
        for group, moments in by_group.items()
    }


def _member(old: Content, totals_held: int) -> Content:
    contributions: Content = {}
    for field, plural in (("signature", "signatures"), ("moments",) * 2, ("scatter", "scatters")):
        for modality, value in old.get(plural, {}).items():
            contributions.setdefault(modality, {})[field] = value
    return renamed(old, description=None, signatures=None, moments=None, scatters=None) | {
        "profile": values.profile(old["description"]),
        "contributions": contributions,
        "totals_held": totals_held,
    }


def _closing(old: Content) -> Content:
    scores = {site: values.final_scores(scores) for site, scores in old["scores"].items()}
    return old | {"scores": scores}


def _scorecard(old: Content) -> Content:
    return old | {"scores": values.final_scores(old["scores"])}


def _standing_member(old: Content) -> Content:
    new = renamed(old, description=None, contributions=None, refitted="enrolled", finished="closed")
    new["profile"] = values.profile(old["description"])
    new["deposits"] = {
        frame: {
            "edition": sent["edition"],
            "classes": sent.get("classes", []),
            "contribution": renamed(sent, edition=None, classes=None),
        }
        for frame, sent in old.get("contributions", {}).items()
    }
    if "scores" in old:
        new["scores"] = values.final_scores(old["scores"])
    return new


def _visit(old: Content) -> Content:
    return renamed(old, refitted="enrolled", finished="closed")


STEPS = {
    "Checkpoint": _checkpoint,
    "Closing": _closing,
    "Model": model,
    "Scorecard": _scorecard,
    "StandingMember": _standing_member,
    "Visit": _visit,
}
