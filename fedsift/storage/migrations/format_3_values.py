"""From format 3 to format 4: the values that several kinds of file hold."""

from typing import Any

import numpy as np

from fedsift.storage.formats import Content
from fedsift.values import ClassMeans, Plan, Reading, Terms, Training

_MOVED_RECIPES = {
    "strategies.sift.recipe:SiftRecipe": "",
    "strategies.ditto:Ditto.Recipe": "strategies.baselines.ditto:Ditto.Recipe",
    "strategies.fedbn:FedBN.Recipe": "strategies.baselines.fedbn:FedBN.Recipe",
    "strategies.scaffold:Scaffold.Recipe": "strategies.baselines.scaffold:Scaffold.Recipe",
}


def way_of_reading(old: Any) -> Reading:
    """Format 1 took an image's first frame, and stretched it between its very extremes."""
    reading = Reading.model_validate(old)
    if reading.rules:
        return reading
    return reading.but(frames=reading.frames or "first", stretch="extremes")


def terms(plan: Content, reading: Any, study: Content, standing: bool = False) -> Terms:
    """The terms that an old plan stands for. `study` has what is known of the rest."""
    recipe = plan.get("recipe", "")
    recipe = _MOVED_RECIPES.get(recipe, recipe)
    options = plan.get("options", {})
    if plan.get("proximal") and not recipe:
        recipe, options = "strategies.baselines.fedprox:FedProx.Recipe", {"mu": plan["proximal"]}
    if plan["signature"] in ("mean", "subspace"):
        embedder = plan["signature_of"] == "embedder"
        options = options | {"embedder": embedder, "rank": plan["subspace_rank"]}

    new_plan = {name: plan[name] for name in Plan.model_fields if name in plan}
    if plan["signature"] == "sums":
        new_plan["signature"] = "classes"
    return Terms(
        strategy=study.get("strategy", ""),
        rounds=study.get("rounds", 0),
        standing=standing,
        privacy=study.get("privacy"),
        reading=way_of_reading(reading),
        plan=Plan(**new_plan),
        training=Training(**{name: plan[name] for name in Training.model_fields if name in plan}),
        method=_method(plan, dict(study.get("privacy") or {}), standing),
        recipe=recipe,
        options=options,
    )


def _method(plan: Content, privacy: Content, standing: bool) -> str:
    if plan["signature"] == "mean":
        return "strategies.baselines.fecfl:MeanFeatures"
    if plan["signature"] == "subspace":
        return "strategies.baselines.pacfl:Subspaces"
    if plan["signature"] != "sums":
        return "strategies.sift.methods:GroupMeans" if plan.get("prior_in_loss") else ""
    if privacy.get("epsilon"):
        return f"strategies.sift.methods:{'NoisySiteSums' if standing else 'NoisyTotals'}"
    return f"strategies.sift.methods:{'ExactTotals' if privacy else 'SiteSums'}"


def renamed(old: Content, **new_names: str | None) -> Content:
    """The content with some fields under new names, and without those that get None."""
    names = {key: new_names.get(key, key) for key in old}
    return {name: old[key] for key, name in names.items() if name}


def profile(description: Content) -> Content:
    return renamed(
        description, peers="simulated_sites", fewest_sites="min_sites", version=None, spent=None
    )


def final_scores(old: Content) -> Content:
    return renamed(old, trials=None, rho=None)


def pooled(old: Content) -> Content:
    return renamed(old, freedom="degrees_of_freedom")


def hyperparameters(advice: Content) -> Content:
    if "sharpness" in advice:  # it was found without the site's labels, and used from 15 up
        sharpness = advice["sharpness"]
        advice = advice | {"shared_sharpness": sharpness, "sharpness": max(sharpness, 15.0)}
    return renamed(
        advice,
        way="em_schedule",
        blind="blind_sharpness",
        shares="blind_shares",
        sums="sums_weight",
        encoders="encoder_weight",
    )


def results_in(totals: list[Content], schema: Content) -> list[Content]:
    """Of an exact secure sum's totals, those of the trials and the scores, in today's fields.

    They are changed in place: the trials are dropped, and the scores get losses of zero.
    """
    has_channels = any(shape.get("channels") for shape in schema["modalities"].values())
    results = totals[5 if has_channels else 4 :]
    for trials in results[:1]:
        trials["vector"] = b""
    for scores in results[1:]:
        if scores["vector"]:
            scores["vector"] += bytes(4 * len(schema["classes"]) * 2 * 64 + 2 * 6)
    return results


def class_means(head_start: Content) -> ClassMeans:
    dtype, shape, data = head_start["support"]
    known = np.frombuffer(data, dtype).reshape(shape) > 0
    return ClassMeans(means=head_start["means"], known=known)
