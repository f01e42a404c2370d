"""A site's encoders through one step: deliveries in, the recipe's training, updates out."""

from copy import deepcopy

import numpy as np

from fedsift import protocol
from fedsift.common.records import Weights, storable
from fedsift.common.seeds import generator
from fedsift.errors import UserError
from fedsift.maths import codec
from fedsift.models.encoders import build, encoders
from fedsift.models.experts import bounded, has_any
from fedsift.models.training import Encoder, Parts
from fedsift.storage.site import Generation
from fedsift.values import JOINT
from strategies.recipe import Recipe
from strategies.site.learner import Fit, Learner
from strategies.site.task import Task


class SiteEncoders:
    def __init__(
        self, recipe: Recipe, learner: Learner, generation: Generation, step: protocol.Step
    ) -> None:
        self._recipe, self._learner = recipe, learner
        self._plan, self._training = learner.terms.plan, learner.terms.training
        self._state, self._round = generation, step.round
        if not isinstance(step, protocol.Collect):  # which goes on from its round's offer
            self._deliver(step)

        self.used: list[Encoder] = []
        """The encoders of this round. A run without rounds delivers none."""
        if generation.shared:
            inputs = learner.inputs
            self.used = encoders(self._training, inputs.schema, inputs.samples.columns, step.round)
        self._candidates = dict.fromkeys(generation.shared, 0)
        if self._training.candidates > 1:
            for encoder in self.used:
                self._candidates |= dict.fromkeys(encoder.parts, self._best_candidate(encoder))
        self._weights = {part: self._whole(part, index) for part, index in self._candidates.items()}
        if self._training.keep_trained:
            self._weights |= generation.trained

    def personal(self) -> Fit:
        """The fit under the weights with which the site predicts."""
        weights = dict(self._weights)
        for encoder in self.used:
            task = self._task(encoder)
            weights |= task.split(self._recipe.personal(task), "Recipe.personal returned")
        return self._learner.fit(weights, self._round)

    def trained(self) -> Fit:
        return Fit(self._learner, self._weights | self._state.trained, self._round)

    def train(self, encoder: Encoder) -> None:
        """Train one encoder. If it diverges, its update shows that, and no other state changes."""
        state, task = self._state, self._task(encoder)
        trained = task.split(self._recipe.train(task), "Recipe.train returned")
        state.trained |= trained
        if not all(map(_is_finite, [*trained.values(), task.outbox])):
            return
        try:
            state.memory[encoder.name] = storable(task.memory)
        except ValueError as error:
            raise UserError(f"task.memory of '{encoder.name}': {error}.") from None
        state.outbox[encoder.name] = task.outbox
        for part, arrays in trained.items():
            state.private[part] = {name: arrays[name] for name in state.private.get(part, ())}

    def bids(self, fit: Fit) -> dict[str, protocol.RawBid]:
        impacts = fit.impacts() if self._plan.impact else np.zeros(len(self.used))
        bids = {}
        for encoder, loss, impact in zip(self.used, fit.losses(), impacts, strict=True):
            rows = self._learner.sendable(np.arange(len(self._learner.targets)), encoder)
            for part in encoder.parts:
                modalities = encoder.modalities if part == JOINT else [part]
                bids[part] = protocol.RawBid(
                    samples=int(has_any(modalities, self._learner.inputs)[rows].sum()),
                    loss=loss,
                    impact=float(impact),
                    drift=self._drift(part) if self._training.keep_trained else 0,
                    candidate=self._candidates[part],
                )
        return bids

    def uploads(self, parts: list[str]) -> protocol.Uploads:
        state, updates = self._state, {}
        for part in sorted(set(parts) & set(state.trained)):
            shared = state.shared[part][self._candidates[part]]
            difference = codec.subtract(state.trained[part], shared)
            owed = state.owed.get(part)
            updates[part], state.owed[part] = codec.compress(difference, owed, self._plan.bits)
        arrays = {part: state.outbox[part] for part in updates if state.outbox.get(part)}
        return protocol.Uploads(updates=updates, arrays=arrays)

    def generation(self, collect_follows: bool = False) -> Generation:
        """What to store. Trained weights are kept only if they are needed and did not diverge."""
        trained = {}
        if collect_follows or self._training.keep_trained:
            trained = {
                part: arrays for part, arrays in self._state.trained.items() if _is_finite(arrays)
            }
        outbox = self._state.outbox if collect_follows else {}
        return self._state.but(trained=trained, outbox=outbox)

    def _deliver(self, step: protocol.Step) -> None:
        state = self._state
        for delivery in step.deliveries:
            self._apply(delivery)
            state.trained.pop(delivery.part, None)
        state.received |= {parcel.part: parcel.arrays for parcel in step.parcels}
        state.outbox = {}
        if not self._training.keep_trained:
            state.trained = {}

    def _apply(self, delivery: protocol.Delivery) -> None:
        state, part, candidates = self._state, delivery.part, self._training.candidates
        if part not in state.shared and self._recipe.overrides("private_layers"):
            initial = self._initial(part)
            state.private[part] = {
                name: initial[name] for name in self._recipe.private_layers(initial)
            }

        copies = state.shared.setdefault(part, [{}] * candidates)
        index = delivery.group if candidates > 1 else 0
        if delivery.snapshot == {}:
            copies[index] = self._recipe.shared_layers(self._initial(part))
        elif delivery.snapshot:
            copies[index] = delivery.snapshot
        for blob in delivery.steps:
            step = codec.decode(blob, copies[index], self._plan.bits)
            copies[index] = codec.add(copies[index], step)

    def _initial(self, part: str) -> Weights:
        inputs = self._learner.inputs
        name = JOINT if self._training.joint else part
        rng = generator(inputs.reading.seed, "initial", name, 0)
        return build(self._training, inputs.schema, name).initial(rng)[part]

    def _whole(self, part: str, candidate: int) -> Weights:
        return self._state.shared[part][candidate] | self._state.private.get(part, {})

    def _best_candidate(self, encoder: Encoder) -> int:
        learner = self._learner
        present = has_any(encoder.modalities, learner.inputs)[learner.judged]
        if not present.any():
            return 0

        def loss(candidate: int) -> float:
            weights: Parts = {part: self._whole(part, candidate) for part in encoder.parts}
            logits = encoder.logits(weights, learner.inputs, learner.judged)
            return learner.loss(bounded(logits), present)

        return min(range(self._training.candidates), key=loss)

    def _task(self, encoder: Encoder) -> Task:
        memory = deepcopy(self._state.memory.get(encoder.name, {}))
        received = self._state.received.get(encoder.name, {})
        return Task(self._learner, encoder, self._round, self._weights, memory, received)

    def _drift(self, part: str) -> float:
        """The cosine distance of the site's weights from the shared ones."""
        shared = self._state.shared[part][0]

        def flat(weights: Weights) -> np.ndarray:
            return np.concatenate([weights[name].ravel() for name in shared], dtype="f8")

        local, common = flat((self._weights | self._state.trained)[part]), flat(shared)
        lengths = np.linalg.norm(local) * np.linalg.norm(common)
        return float(np.nan_to_num(1 - local @ common / (lengths + 1e-12)))


def _is_finite(arrays: Weights) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())
