"""Making room in a model for classes that no site of its federation had."""

import numpy as np

from fedsift.common.records import Array
from fedsift.models.model import Model
from fedsift.values import Pooled


def with_classes(model: Model, added: list[str]) -> Model:
    """A model to adapt from. The new classes come last, so the others keep their numbers.

    The sums can have a class without samples. Trained encoders and additive models cannot, and go.
    """
    schema, origin = model.schema_, model.origin
    sides = 2 if schema.multi_label else 1

    def padded(by_class: Array) -> Array:
        zeros = np.zeros((len(added), *by_class.shape[1:]), by_class.dtype)
        return np.concatenate(
            [part for side in np.split(by_class, sides) for part in (side, zeros)]
        )

    def widened(sums: Pooled) -> Pooled:
        counts, means, support = map(padded, (sums.counts, sums.means, sums.support))
        return sums.but(counts=counts, means=means, support=support)

    origin = origin.but(
        weights={},
        additive={},
        pooled={name: [*map(widened, groups)] for name, groups in origin.pooled.items()},
        hyperparameters=origin.hyperparameters | {"sums_weight": 1.0, "encoder_weight": 0.0},
    )
    return model.but(schema_=schema.but(classes=[*schema.classes, *added]), origin=origin)
