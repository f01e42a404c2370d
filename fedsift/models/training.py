"""What every trainable encoder offers, and what it is given to train on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedsift.common.records import Array, Weights
from fedsift.models.inputs import Inputs
from fedsift.values import Training

Parts = dict[str, Weights]
"""An encoder's weights, by the part that they are shared in."""


@dataclass(frozen=True)
class TrainingJob:
    """The samples and the loss of one call to train an encoder."""

    training: Training
    rows: Array
    targets: Array
    offset: Array
    """Added to the logits: the site's log prior, or zeros."""
    rng: np.random.Generator
    class_means: Array | None = None
    """For a head to replay; NaN for a class that nobody signed."""
    pull: float = 0.0
    anchor: Parts | None = None
    """`pull / 2 * |w - anchor|^2` is added to the loss. With no anchor, it is the start."""
    loss: Callable[[Any, Any, Array], Any] | None = None
    """In place of cross-entropy: from tensors of logits and targets, and positions in `rows`."""
    gradient: Callable[[Parts, Parts], Parts] | None = None
    """From the weights and the loss's gradient at each step, the gradient to follow."""


class Encoder(Protocol):
    """It holds no weights. They are passed in and out as arrays."""

    name: str
    modalities: list[str]
    parts: list[str]

    def initial(self, rng: np.random.Generator) -> Parts: ...

    def logits(self, weights: Parts, inputs: Inputs, rows: Array) -> Array: ...

    def train(self, weights: Parts, inputs: Inputs, job: TrainingJob) -> Parts: ...
