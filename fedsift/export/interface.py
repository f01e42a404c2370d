"""What every exported model takes and gives."""

import numpy as np

from fedsift.common.records import Array
from fedsift.models import probe
from fedsift.models.model import Model
from fedsift.schema import frame, tables

_OUTPUTS = {
    "": ["probabilities"],
    "regression": ["prediction", "low", "high"],
    "survival": ["risk"],
    "anomaly": ["score"],
}


def outputs_of(model: Model) -> list[str]:
    return _OUTPUTS[model.reading.task]


def made_up(model: Model, count: int) -> dict[str, Array]:
    """Random samples of each modality, at the scales of the real ones."""
    return {name: _made_up(model, name, count).astype("f4") for name in model.modalities}


def _made_up(model: Model, name: str, count: int) -> Array:
    shape, random = model.shapes[name], np.random.RandomState(0)
    if shape.kind == "image":
        return random.randint(30, 226, (count, 6, 6, 3)).repeat(8, 1).repeat(8, 2)
    if shape.kind == "signal":
        size = max(shape.length, 8), len(shape.channels)
        values = np.array([probe.signal(random, *size)[: shape.length] for _ in range(count)])
    else:
        values = random.randn(count, len(shape.channels))
    scale = model.schema_.moments.get(name)
    if scale is None:
        return values
    is_category = np.array([bool(tables.category_of(channel)) for channel in shape.channels])
    drawn = random.rand(*values.shape) < scale.mean
    return np.where(is_category, drawn, values * frame.deviation(scale) + scale.mean)
