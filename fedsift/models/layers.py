"""The layers that a model is made of. Each maps (samples, inputs) to (samples, outputs).

A layer holds all its own numbers, so a saved model does not change when the code that fits it does.
`fedsift.export` has the same layers for ONNX and for C.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedsift.common.records import Array, Finite, Record
from fedsift.maths.labelling import ONE_LABEL, labelling
from fedsift.models.additive import AdditiveTerms
from fedsift.models.discriminant import Discriminant
from fedsift.models.gaussian import Gaussian
from fedsift.models.trees import Trees
from fedsift.schema.frame import standardise
from fedsift.values import Moments

LARGEST_EXPONENT = 5.0
"""So that a sample far from all others gets no absurd answer."""
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "arcsinh": np.arcsinh,
    "tanh": np.tanh,
    "exp": lambda values: np.exp(values.clip(max=LARGEST_EXPONENT)),
}


class Standardise(Record):
    kind: Literal["standardise"] = "standardise"
    scale: Moments

    def apply(self, values: Array) -> Array:
        return standardise(values, self.scale)


class Affine(Record):
    """values @ weight + bias. Either may be left out."""

    kind: Literal["affine"] = "affine"
    weight: Finite | None = None
    bias: Finite | None = None

    def apply(self, values: Array) -> Array:
        if self.weight is not None:
            values = values @ self.weight
        return values if self.bias is None else values + self.bias


class Pointwise(Record):
    """A function of each number, in the columns from `first` on."""

    kind: Literal["pointwise"] = "pointwise"
    function: Literal["arcsinh", "tanh", "exp"]
    first: int = 0

    def apply(self, values: Array) -> Array:
        function = _FUNCTIONS[self.function]
        return np.c_[values[:, : self.first], function(values[:, self.first :])]


class Softmax(Record):
    kind: Literal["softmax"] = "softmax"

    def apply(self, values: Array) -> Array:
        return ONE_LABEL.probabilities(values)


class Logits(Record):
    """The logits of probabilities, once `floor` is added to that of every outcome."""

    kind: Literal["logits"] = "logits"
    floor: float
    multi_label: bool

    def apply(self, values: Array) -> Array:
        return labelling(self.multi_label).logits(values, self.floor)


Layer = Annotated[
    Standardise
    | Affine
    | Pointwise
    | AdditiveTerms
    | Softmax
    | Logits
    | Gaussian
    | Discriminant
    | Trees,
    Field(discriminator="kind"),
]


def apply(layers: Iterable[Layer], values: Array) -> Array:
    for layer in layers:
        values = layer.apply(values)
    return values
