"""A site's encoders through one step: deliveries in, the recipe's training, updates out."""

from copy import deepcopy

import numpy as np

from client_app.store import Generation
from fedsift import protocol
from fedsift.common.records import Weights, storable
from fedsift.common.seeds import generator
from fedsift.errors import UserError
from fedsift.maths import codec
from fedsift.models.encoders import Encoder, Parts, build, encoders
from fedsift.models.model import gather
from strategies.recipe import Recipe
from strategies.site.learner import Fit, Learner
from strategies.site.task import Task


class Holdings:
    def __init__(
        self, recipe: Recipe, learner: Learner, generation: Generation, step: protocol.Step
    ) -> None:
        self._recipe, self._learner, self._plan = recipe, learner, recipe.plan
        self._held, self._round = generation, step.round
        inputs = learner.inputs
        learner.advice = step.advice
        self.used = encoders(self._plan, inputs.schema, inputs.samples.columns, step.round)
        if not isinstance(step, protocol.Collect):  # which goes on from its round's offer
            self._deliver(step)
        self._candidates = dict.fromkeys(generation.shared, 0)
        for encoder in self.used if self._plan.candidates > 1 else ():
            self._candidates |= dict.fromkeys(encoder.parts, self._best_candidate(encoder))
        self._weights = {part: self._whole(part, i) for part, i in self._candidates.items()}
        if self._plan.keep_trained:
            self._weights |= generation.trained

    def personal(self) -> Fit:
        """Under the weights with which the site predicts."""
        weights = dict(self._weights)
        for encoder in self.used:
            task = self._task(encoder)
            weights |= task.split(self._recipe.personal(task), "Recipe.personal returned")
        return Fit(self._learner, self.used, weights, self._round)

    def trained(self) -> Fit:
        return Fit(self._learner, self.used, self._weights | self._held.trained, self._round)

    def train(self, encoder: Encoder) -> None:
        """If training diverges, its update shows that, and the site's own state stays as it was."""
        held, task = self._held, self._task(encoder)
        trained = task.split(self._recipe.train(task), "Recipe.train returned")
        held.trained |= trained
        if not all(map(_finite, [*trained.values(), task.outbox])):
            return
        try:
            held.memory[encoder.name] = storable(task.memory)
        except ValueError as error:
            raise UserError(f"task.memory of '{encoder.name}': {error}.") from None
        held.outbox[encoder.name] = task.outbox
        for part, arrays in trained.items():
            held.private[part] = {name: arrays[name] for name in held.private.get(part, ())}

    def bids(self, fit: Fit) -> dict[str, protocol.RawBid]:
        impacts = fit.impacts() if self._plan.impact else np.zeros(len(self.used))
        return {
            part: protocol.RawBid(
                samples=self._samples(encoder, part),
                loss=loss,
                impact=float(impact),
                drift=self._drift(part) if self._plan.keep_trained else 0,
                candidate=self._candidates[part],
            )
            for encoder, loss, impact in zip(self.used, fit.losses(), impacts, strict=True)
            for part in encoder.parts
        }

    def uploads(self, parts: list[str]) -> protocol.Uploads:
        held, updates = self._held, {}
        for part in sorted(set(parts) & set(held.trained)):
            shared = held.shared[part][self._candidates[part]]
            difference = codec.subtract(held.trained[part], shared)
            owed, bits = held.owed.get(part), self._plan.bits
            updates[part], held.owed[part] = codec.compress(difference, owed, bits)
        arrays = {part: held.outbox[part] for part in updates if held.outbox.get(part)}
        return protocol.Uploads(updates=updates, arrays=arrays)

    def generation(self, collect_follows: bool = False) -> Generation:
        """What to store: trained weights only if they are needed and did not diverge."""
        needed = collect_follows or self._plan.keep_trained
        trained = {part: w for part, w in self._held.trained.items() if needed and _finite(w)}
        return self._held.but(trained=trained, outbox=self._held.outbox if collect_follows else {})

    def _deliver(self, step: protocol.Step) -> None:
        held, plan = self._held, self._plan
        for delivery in step.deliveries:
            part, slot = delivery.part, delivery.group if plan.candidates > 1 else 0
            if plan.recipe and part not in held.shared:
                initial = self._initial(part)
                private = self._recipe.private_layers(initial)
                held.private[part] = {name: initial[name] for name in private}
            copies = held.shared.setdefault(part, [{}] * plan.candidates)
            if delivery.snapshot == {}:
                copies[slot] = self._recipe.shared_layers(self._initial(part))
            elif delivery.snapshot:
                copies[slot] = delivery.snapshot
            for blob in delivery.steps:
                copies[slot] = codec.add(copies[slot], codec.decode(blob, copies[slot], plan.bits))
            held.trained.pop(part, None)
        held.received |= {parcel.part: parcel.arrays for parcel in step.parcels}
        held.outbox = {}
        if not plan.keep_trained:
            held.trained = {}

    def _initial(self, part: str) -> Weights:
        inputs, name = self._learner.inputs, protocol.JOINT if self._plan.joint else part
        rng = generator(inputs.reading.seed, "initial", name, 0)
        return build(self._plan, inputs.schema, name).initial(rng)[part]

    def _whole(self, part: str, candidate: int) -> Weights:
        return self._held.shared[part][candidate] | self._held.private.get(part, {})

    def _best_candidate(self, encoder: Encoder) -> int:
        def loss(candidate: int) -> float:
            weights: Parts = {part: self._whole(part, candidate) for part in encoder.parts}
            learner = self._learner
            return learner.loss(gather([encoder], weights, learner.inputs, learner.judged, None), 0)

        return min(range(self._plan.candidates), key=loss)

    def _task(self, encoder: Encoder) -> Task:
        memory = deepcopy(self._held.memory.get(encoder.name, {}))
        received = self._held.received.get(encoder.name, {})
        return Task(self._learner, encoder, self._round, self._weights, memory, received)

    def _samples(self, encoder: Encoder, part: str) -> int:
        joint = part == protocol.JOINT
        having = self._learner.having(encoder) if joint else self._learner.inputs.present(part)
        return int(having.sum())

    def _drift(self, part: str) -> float:
        own, shared = (self._weights | self._held.trained)[part], self._held.shared[part][0]
        a, b = (np.concatenate([w[k].ravel() for k in shared], dtype="f8") for w in (own, shared))
        return float(np.nan_to_num(1 - a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-12)))


def _finite(arrays: Weights) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())
