"""From format 3 to format 4: a model becomes layers.

The numbers here are those that format 3 had in its code, and format 4 keeps in the layers.
"""

import numpy as np

from fedsift.models.discriminant import Discriminant
from fedsift.models.experts import Chain, Experts
from fedsift.models.fusion import Blend, Forest, Linear
from fedsift.models.gaussian import Gaussian
from fedsift.models.inputs import no_inputs
from fedsift.models.layers import Logits
from fedsift.models.model import Fusion, Model, Origin
from fedsift.models.trees import Trees
from fedsift.storage.formats import Content
from fedsift.storage.migrations import format_3_values as values
from fedsift.storage.migrations.format_3_values import renamed
from fedsift.values import Moments, Schema


def model(old: Content) -> Content:
    schema = Schema.model_validate(old["schema_"])
    reading = values.way_of_reading(old["reading"])
    scales = {name: Moments.model_validate(scale) for name, scale in old["scales"].items()}
    origin = Origin.model_validate(
        {
            "terms": values.terms(old["plan"], reading, {}),
            "round": old["round"],
            "weights": old["weights"],
            "pooled": {name: [*map(values.pooled, sums)] for name, sums in old["pooled"].items()},
            "hyperparameters": values.hyperparameters(old["advice"]),
        }
    )
    experts_of = _sift_experts if old["fusion"]["kind"] == "blend" else _weighted_experts
    experts = {
        name: experts_of(name, content, schema.multi_label)
        for name, content in old["experts"].items()
    }
    inputs = no_inputs(schema, reading, old["modalities"], scales)
    new = dict(Model.of(inputs, origin, experts, _fusion(old["fusion"])))
    if not reading.rules:  # close calls were not embedded again
        new["close_call"] = 0.0
    return new | {"detectors": old["familiar"], "counts": old["counts"]}


def _sift_experts(modality: str, old: Content, multi_label: bool) -> Experts:
    shared, local = [], []
    if old["gaussian"]:
        volume = 0.0 if multi_label else 0.25
        gaussian = Gaussian(**old["gaussian"], multi_label=multi_label, tail=0.3, volume=volume)
        shared.append(Chain(modality=modality, source="embeddings", layers=[gaussian]))
    if old["trees"]:
        logits = Logits(floor=0.03, multi_label=multi_label)
        trees = Trees(**old["trees"])
        local.append(Chain(modality=modality, source="columns", layers=[trees, logits]))
    if old["discriminant"]:
        head = _discriminant(old["discriminant"], multi_label)
        weight = 0.3 if old["trees"] else 1.0
        local.append(Chain(modality=modality, source="embeddings", layers=[head], weight=weight))
    return [shared, local]


def _weighted_experts(modality: str, old: Content, multi_label: bool) -> Experts:
    head = _discriminant(old["own"], multi_label)
    shared = local = Chain(modality=modality, source="embeddings", layers=[head])
    if old["head_start"]:
        head = _discriminant(old["head_start"], multi_label)
        shared = Chain(modality=modality, source="features", layers=[head])
    return [[shared], [local]]


def _discriminant(old: Content, multi_label: bool) -> Discriminant:
    exponent = min(25.0, (old["means"].shape[1] + 4) / 2)
    return Discriminant(**old, exponent=exponent, degrees_of_freedom=4.0, multi_label=multi_label)


def _fusion(old: Content) -> Fusion:
    if old["kind"] == "linear":
        return Linear(**old)
    if old["kind"] == "forest":
        trees = Trees(**renamed(old, kind=None, multi_label=None))
        return Forest(multi_label=old["multi_label"], trees=trees)

    # The three experts are the encoder, the federation's model and the site's own.
    if old["kind"] == "blend":
        local = np.array([0, 0, 1])
    else:
        local = old["own_share"] * np.array([-1, -1, 1])
    return Blend(
        **renamed(old, kind=None, weights=None, own_share=None),
        weights=old["weights"] * [1, 1, 0],
        local_weights=old["weights"] * local,
    )
