"""A site's answer to each request. It follows the plan, within its owner's policy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from client_app import signature
from client_app.home import Home
from client_app.learner import Learner
from client_app.store import Generation, Store, Terms
from fedsift import codec, protocol
from fedsift.data import checks
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.models import embedders
from fedsift.models.encoders import Encoder, Parts, build, encoders, uses_embeddings
from fedsift.models.fusion import Fusion
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.records import Array, Weights
from fedsift.references import is_reference
from fedsift.seeds import generator
from fedsift.settings import listed


class Site:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self.store = home, store
        self._private = set(listed(home.policy.private))

    def answer(self, request: protocol.Request) -> protocol.Reply:
        reply: protocol.Reply = getattr(self, type(request).__name__.lower())(request)
        return reply

    # ---- Joining ----

    def describe(self, request: protocol.Describe) -> protocol.Description:
        if request.version != protocol.VERSION:
            raise UserError(
                f"The coordinator speaks protocol {request.version} and this site"
                f" {protocol.VERSION}. Install one version of fedsift everywhere."
            )
        reading = self._home.policy.applied_to(request.reading)
        self._refuse_code(*reading.embedders.values())
        samples = self._home.read(reading)
        checks.refuse(self._home.inspect(samples))
        self._home.policy.check_private(samples.columns)
        if not self.store.has(Terms):
            self.store.save(Terms(reading=request.reading, fingerprint=samples.fingerprint))
        self._samples = self._unchanged(samples)
        summarised = self._eligible(samples.targets(samples.classes))
        return protocol.Description(
            version=protocol.VERSION,
            name=self._home.name,
            peers=self._home.peers,
            n_train=len(samples.train_rows),
            n_test=len(samples.test_rows),
            classes=samples.classes,
            multi_label=samples.multi_label,
            modalities={m: embedders.describe(c, reading) for m, c in samples.columns.items()},
            moments={
                name: signature.channel_moments(samples.columns[name], rows)
                for name, rows in summarised.items()
                if samples.columns[name].channels
            },
            private=sorted(self._private),
            budget=self._home.budget,
            spent=self.store.log.spent(),
        )

    def draft(self, request: protocol.Draft) -> protocol.Initial:
        plan, schema = request.plan, request.schema_
        self._refuse_code(plan.encoder)
        weights: dict[str, list[Weights]] = {part: [] for part in request.parts}
        for name in [protocol.JOINT] if plan.joint else request.parts:
            for candidate in range(plan.candidates):
                rng = generator(self._reading.seed, "initial", name, candidate)
                for part, arrays in build(plan, schema, name).initial(rng).items():
                    weights[part].append(arrays)
        sizes = {
            p: len(protocol.Initial(weights={p: w}, sizes={}).pack()) for p, w in weights.items()
        }
        fits = sum(sizes.values()) <= request.most
        return protocol.Initial(weights=weights if fits else {}, sizes=sizes)

    def sign(self, request: protocol.Sign) -> protocol.Signatures:
        plan, schema = request.plan, request.schema_
        self._refuse_code(plan.encoder)
        self.store.save(request)
        self._setup = request
        inputs = Inputs(self._samples, schema, self._reading, {})
        targets = self._samples.targets(schema.classes)
        signatures, moments = {}, {}
        for name, rows in self._eligible(targets).items():
            wanted = plan.signature == "classes" or plan.fusion == "weighted"
            if wanted or uses_embeddings(plan, schema, name):
                embeddings = inputs.embeddings(name)[rows]
                moments[name] = signature.moments(embeddings)
            if plan.signature == "classes":
                if means := signature.class_means(embeddings, targets[rows]):
                    signatures[name] = means
            elif plan.signature != "none":
                signatures[name] = signature.label_free(inputs, name, rows, plan)
        return protocol.Signatures(signatures=signatures, moments=moments)

    def enrol(self, request: protocol.Enrol) -> protocol.Scores:
        self.store.save(request.but(deliveries=[]))
        for cached in ("_inputs", "_learner"):
            vars(self).pop(cached, None)
        generation = self._deliver(Generation(), request)
        used, weights, fusion = self._save_model(generation, request)
        self.store.after(request, generation)
        return protocol.Scores(correct=self._learner.correct(used, weights, fusion))

    # ---- Rounds ----

    def offer(self, request: protocol.Offer) -> protocol.Bids:
        generation = self._deliver(self.store.before(request), request)
        plan, learner, round = self._setup.plan, self._learner, request.round
        used = self._encoders(round)
        weights, candidates = self._current(generation, used)
        evidence = learner.evidence(used, weights)
        fusion = learner.fuse(evidence, round)
        correct = learner.correct(used, weights, fusion)

        if plan.train == "before-bid":
            for encoder in used:
                weights |= learner.train(encoder, weights, round)
            generation.trained = weights
            if plan.upload == "on-collect":
                evidence = learner.evidence(used, weights)
                fusion = learner.fuse(evidence, round) if plan.impact else fusion
        impacts = learner.impact(fusion, evidence, round) if plan.impact else np.zeros(len(used))
        bids = {
            part: protocol.RawBid(
                loss=learner.loss(evidence, i),
                impact=float(impacts[i]),
                drift=_drift(weights[part], generation.shared[part][0]) if plan.keep_trained else 0,
                candidate=candidates[part],
            )
            for i, encoder in enumerate(used)
            for part in encoder.parts
            if plan.upload != "never" and part not in self._withheld
        }
        updates = self._updates(generation, request.upload, candidates)
        self._keep(request, generation, trained=plan.upload == "on-collect")
        return protocol.Bids(correct=correct, bids=bids, updates=updates)

    def collect(self, request: protocol.Collect) -> protocol.Uploads:
        generation = self.store.before(request)
        used = self._encoders(request.round)
        weights, candidates = self._current(generation, used)
        for encoder in used:
            if self._setup.plan.train == "on-collect" and set(encoder.parts) & set(request.upload):
                generation.trained |= self._learner.train(encoder, weights, request.round)
        updates = self._updates(generation, request.upload, candidates)
        self._keep(request, generation, trained=False)
        return protocol.Uploads(updates=updates)

    def close(self, request: protocol.Close) -> protocol.FinalScores:
        generation = self._deliver(self.store.before(request), request)
        return self._learner.final_scores(*self._save_model(generation, request))

    # ---- The run's fixed terms, read from the store when the process is new ----

    @cached_property
    def _reading(self) -> protocol.Reading:
        reading = self._home.policy.applied_to(self.store.load(Terms).reading)
        self._refuse_code(*reading.embedders.values())
        return reading

    @cached_property
    def _samples(self) -> Samples:
        return self._unchanged(self._home.read(self._reading))

    @cached_property
    def _setup(self) -> protocol.Sign:
        setup = self.store.load(protocol.Sign)
        self._refuse_code(setup.plan.encoder)
        return setup

    @cached_property
    def _inputs(self) -> Inputs:
        samples = self._samples
        if self._setup.plan.joint:  # every part of a joint encoder learns from all that it reads
            columns = {m: c for m, c in samples.columns.items() if m not in self._private}
            samples = replace(samples, columns=columns)
        scales = self.store.load(protocol.Enrol).scales
        return Inputs(samples, self._setup.schema_, self._reading, scales)

    @cached_property
    def _learner(self) -> Learner:
        head_starts = self.store.load(protocol.Enrol).head_starts
        return Learner(self._home.name, self._inputs, self._setup.plan, head_starts)

    @property
    def _withheld(self) -> set[str]:
        return set() if self._setup.plan.joint else self._private

    def _unchanged(self, samples: Samples) -> Samples:
        if samples.fingerprint != self.store.load(Terms).fingerprint:
            raise UserError(
                f"The data of site '{self._home.name}' has changed since the run began."
                " Put it back, or start a new run."
            )
        return samples

    def _refuse_code(self, *names: str) -> None:
        for name in names:
            if is_reference(name) and not self._home.policy.allow_code:
                raise UserError(f"The study asks to run '{name}'. To agree, set allow-code=true.")

    def _eligible(self, targets: Array) -> dict[str, Array]:
        """For each modality that may be summarised, the rows that may be."""
        train, fewest = self._samples.train_rows, self._reading.min_class_size
        rows = {
            name: signature.eligible(targets, train[column.present[train]], fewest)
            for name, column in self._samples.columns.items()
            if name not in self._private
        }
        return {name: found for name, found in rows.items() if len(found)}

    # ---- Weights in and out ----

    def _encoders(self, round: int) -> list[Encoder]:
        return encoders(self._setup.plan, self._setup.schema_, self._inputs.samples.columns, round)

    def _deliver(self, generation: Generation, step: protocol.Step) -> Generation:
        plan = self._setup.plan
        for delivery in step.deliveries:
            part, slot = delivery.part, delivery.group if plan.candidates > 1 else 0
            held = generation.shared.setdefault(part, [{}] * plan.candidates)
            if delivery.snapshot == {}:
                held[slot] = build(plan, self._setup.schema_, part).initial(generator(0))[part]
            elif delivery.snapshot:
                held[slot] = delivery.snapshot
            for blob in delivery.steps:
                held[slot] = codec.add(held[slot], codec.decode(blob, held[slot], plan.bits))
            generation.trained.pop(part, None)
        if not plan.keep_trained:
            generation.trained = {}
        return generation

    def _current(
        self, generation: Generation, used: Sequence[Encoder]
    ) -> tuple[Parts, dict[str, int]]:
        """The weights to work from, and which candidate each part is."""
        weights = {part: held[0] for part, held in generation.shared.items()}
        candidates = dict.fromkeys(weights, 0)
        for encoder in used if self._setup.plan.candidates > 1 else ():
            options = [
                {part: generation.shared[part][index] for part in encoder.parts}
                for index in range(self._setup.plan.candidates)
            ]
            best = int(np.argmin([self._learner.encoder_loss(encoder, each) for each in options]))
            weights |= options[best]
            candidates |= dict.fromkeys(encoder.parts, best)
        if self._setup.plan.keep_trained:
            weights |= generation.trained
        return weights, candidates

    def _save_model(
        self, generation: Generation, step: protocol.Step
    ) -> tuple[list[Encoder], Parts, Fusion]:
        used = self._encoders(step.round)
        weights, _ = self._current(generation, used)
        fusion = self._learner.fuse(self._learner.evidence(used, weights), step.round)
        Model(
            schema_=self._setup.schema_,
            plan=self._setup.plan,
            reading=self._reading,
            round=step.round,
            modalities=sorted(self._inputs.samples.columns),
            scales=self._inputs.scales,
            weights=weights,
            experts=self._learner.experts if self._setup.plan.fusion == "weighted" else {},
            fusion=fusion,
        ).save(self.store.model(final=isinstance(step, protocol.Close)))
        return used, weights, fusion

    def _updates(
        self, generation: Generation, parts: list[str], candidates: dict[str, int]
    ) -> dict[str, bytes]:
        updates = {}
        for part in sorted(set(parts) & set(generation.trained) - self._withheld):
            shared = generation.shared[part][candidates[part]]
            difference = codec.subtract(generation.trained[part], shared)
            owed, bits = generation.owed.get(part), self._setup.plan.bits
            updates[part], generation.owed[part] = codec.compress(difference, owed, bits)
        return updates

    def _keep(self, step: protocol.Step, generation: Generation, trained: bool) -> None:
        """Store the generation; trained weights only if they are needed and did not diverge."""
        generation.trained = {
            part: arrays
            for part, arrays in generation.trained.items()
            if (trained or self._setup.plan.keep_trained)
            and all(np.isfinite(array).all() for array in arrays.values())
        }
        self.store.after(step, generation)


def _drift(own: Weights, shared: Weights) -> float:
    a, b = (np.concatenate([w[name].ravel() for name in shared], dtype="f8") for w in (own, shared))
    return float(np.nan_to_num(1 - a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-12)))
