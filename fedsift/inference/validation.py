"""`validate=MODEL`: a model as it travels in a run's terms, and the samples to score it on."""

from base64 import b64decode, b64encode
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedsift.common.words import some
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.models.experts import TrainedNetwork
from fedsift.models.model import Model
from fedsift.storage.models import open_model
from fedsift.values import Terms


def packed(folder: str) -> str:
    return b64encode(open_model(Path(folder).expanduser()).bare().pack()).decode()


def model_in(terms: Terms) -> Model:
    return _unpacked(terms.validated)


@lru_cache(maxsize=1)
def _unpacked(content: str) -> Model:
    try:
        return Model.unpack(b64decode(content))
    except ValueError:
        raise UserError("The model that the coordinator wants scored is damaged.") from None


def builders_in(model: Model) -> list[str]:
    """The names of the embedders and networks that it would have a site build."""
    names = [*model.reading.embedders.values()]
    for branch in model.branches:
        if isinstance(branch.encoder, TrainedNetwork):
            names += [plan.architecture for plan in branch.encoder.design.blueprints.values()]
    return names


def to_score(samples: Samples, model: Model) -> Samples:
    """The labelled samples, all as test samples. Data that marks its own has only those scored."""
    has_split = any(decision.role == "split" for decision in samples.plan.decisions)
    rows = np.flatnonzero(samples.labelled)
    if has_split and len(samples.test_rows):
        rows = samples.test_rows
    columns = {name: column for name, column in samples.columns.items() if name in model.modalities}
    if not columns:
        raise UserError(
            f"{samples.source} has none of the model's inputs: {some(model.modalities)}."
        )
    unknown = sorted(set(samples.classes) - set(model.schema_.classes))
    if unknown and model.classes:
        classes = some(model.schema_.classes)
        raise UserError(f"{samples.source} has the class '{unknown[0]}', and the model {classes}.")
    samples = replace(samples, columns=columns, test=np.ones(len(samples), bool), is_drawn=False)
    return samples.take(rows[samples.present[rows]], keep_empty=True)
