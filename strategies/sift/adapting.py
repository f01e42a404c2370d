"""Fitting a model from sums to a site that took no part, and to no site at all."""

from collections.abc import Mapping

import numpy as np

from fedsift.common import chunks
from fedsift.common.seeds import generator
from fedsift.models.fusion import Linear
from fedsift.models.head import Head
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.schema.frame import floored
from fedsift.values import Plan, Pooled, Reading, Schema
from strategies.sift.learner import SiftLearner
from strategies.sift.pooling import Pool


def learner_for(model: Model, inputs: Inputs, unlabelled: Inputs) -> SiftLearner:
    """With the sums of the group whose class means lie nearest to the site's samples."""
    pooled = {
        name: min(model.pooled[name], key=lambda each: _distance(each, name, inputs, unlabelled))
        for name in inputs.samples.columns
        if name in model.pooled
    }
    learner = SiftLearner("", inputs, unlabelled, model.plan, pooled)
    learner.advice = model.advice
    return learner


def blank_model(schema: Schema, plan: Plan, reading: Reading, modalities: list[str]) -> Model:
    return Model(
        schema_=schema,
        plan=plan,
        reading=reading,
        round=0,
        modalities=modalities,
        scales={},
        weights={m: Head(plan, schema, m).initial(generator(0))[m] for m in modalities},
        experts={},
        fusion=Linear.plain(len(modalities), len(schema.classes), schema.labelling),
    )


def from_sums(plain: Model, pools: Mapping[str, Pool], advice: dict[str, float]) -> Model:
    """The shared model. It keeps each group's sums too, for `fedsift adapt` to choose from."""
    sums = {name: pool.for_anyone() for name, pool in pools.items() if pool.everyone}
    if any(len(each) > 1 for each in sums.values()):  # no one group's encoder suits everyone
        advice = advice | {"sums": 1.0, "encoders": 0.0}
    return unfitted(plain.but(pooled=sums, advice=advice))


def unfitted(model: Model) -> Model:
    """The model of a site with no samples, from the first sums of each modality."""
    nothing = model.no_samples()
    learner = learner_for(model, nothing, nothing)
    familiar = {name: learner.familiar(name) for name in model.modalities}
    return model.but(experts=learner.from_sums()[0], fusion=learner.blend(), familiar=familiar)


def _distance(pooled: Pooled, modality: str, inputs: Inputs, unlabelled: Inputs) -> float:
    """Of each sample to its own class's mean, or without a label to the nearest."""
    unit, total = np.sqrt(floored(pooled.within.diagonal)), 0.0
    means = pooled.means.astype("f8") / unit
    for each in (inputs, unlabelled):
        rows = chunks.some(np.flatnonzero(each.present(modality)), len(means))
        points = each.embeddings(modality)[rows] / unit
        distances = (means**2).sum(axis=1) - 2 * points @ means.T
        allowed = np.tile(pooled.support > 0, (len(rows), 1))
        if each is inputs and each.schema.labelling.exclusive:
            allowed &= each.samples.targets(each.schema.classes)[rows]
        total += np.where(allowed, distances, np.inf).min(axis=1)[allowed.any(axis=1)].sum()
    return total
