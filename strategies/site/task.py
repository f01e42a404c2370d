"""What a recipe is handed: one encoder, at one site, in one round."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fedsift.common.records import Array, Weights, misfit, sendable
from fedsift.errors import UserError
from fedsift.models.training import Encoder, Parts
from strategies.site.learner import Learner


class Task:
    name: str
    """The encoder's modality."""
    round: int
    weights: Weights
    """The group's, with this site's private layers. A joint encoder's branches are 'acc/...'."""
    targets: Array
    """(samples, classes) booleans, for the samples that `fit` trains on."""
    memory: dict[Any, Any]
    """The recipe's own numbers and arrays. What `train` leaves here survives restarts."""
    received: Weights
    """The arrays of the strategy's latest `part.send`. Empty before the first."""

    def __init__(
        self,
        learner: Learner,
        encoder: Encoder,
        round: int,
        weights: Parts,
        memory: dict[Any, Any],
        received: Weights,
    ) -> None:
        self._learner, self._encoder, self._start = learner, encoder, weights
        self._rows = learner.rows(encoder)
        self.name, self.round = encoder.name, round
        self.memory, self.received = memory, received
        self.weights = {name: array.copy() for name, array in self._flat(weights).items()}
        self.targets = learner.targets[self._rows]
        self.outbox: Weights = {}

    def fit(
        self,
        weights: Weights,
        *,
        pull: float = 0.0,
        loss: Callable[[Any, Any, Array], Any] | None = None,
        gradient: Callable[[Weights, Weights], Weights] | None = None,
    ) -> Weights:
        """Train from `weights` for the study's epochs, and return the result.

        pull: adds `pull / 2 * |w - task.weights|^2` to the loss.
        loss: `loss(logits, targets, rows)` in place of cross-entropy. It gets a batch as torch
            tensors, with its positions in `task.targets`, and returns the batch's mean.
        gradient: `gradient(weights, gradient)` gives the gradient to follow at each step. All
            three are NumPy arrays by name, for the layers that gradients move.
        """
        start = self.split(weights, "task.fit was given")
        if not len(self._rows):
            return self._flat(start)

        def follow(current: Parts, of_loss: Parts) -> Parts:
            assert gradient is not None
            changed = gradient(self._flat(current), self._flat(of_loss))
            return self.split(changed, "The gradient hook returned", like=of_loss)

        job = replace(
            self._learner.job(self._encoder, self.round),
            pull=pull,
            anchor=self._start if pull else None,
            loss=loss,
            gradient=follow if gradient else None,
        )
        return self._flat(self._encoder.train(start, self._learner.inputs, job))

    def logits(self, weights: Weights) -> Array:
        """(samples, classes) under these weights, in the order of `targets`."""
        parts = self.split(weights, "task.logits was given")
        return self._encoder.logits(parts, self._learner.inputs, self._rows)

    def send(self, arrays: Weights) -> None:
        """Send arrays with this round's update. If the budget is too small, neither leaves."""
        try:
            self.outbox |= sendable(arrays)
        except ValueError as error:
            raise UserError(f"task.send for '{self.name}': {error}.") from None

    def split(self, weights: Weights, source: str, like: Parts | None = None) -> Parts:
        """`weights` by part, after checking that they have the encoder's names and shapes."""
        like = like or self._start
        if cause := misfit(weights, self._flat(like)):
            raise UserError(f"{source} arrays that do not fit '{self.name}': {cause}.")
        return {
            part: {
                key: np.asarray(weights[self._name(part, key)], array.dtype)
                for key, array in like[part].items()
            }
            for part in self._encoder.parts
        }

    def _flat(self, parts: Parts) -> Weights:
        return {
            self._name(part, key): array
            for part in self._encoder.parts
            for key, array in parts[part].items()
        }

    def _name(self, part: str, key: str) -> str:
        return key if part == self.name else f"{part}/{key}"
