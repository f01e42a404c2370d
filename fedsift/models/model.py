"""A whole model, as data. `fedsift.storage.models` saves and opens it."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from fedsift.common import chunks
from fedsift.common.records import Array, Finite, Record
from fedsift.common.references import is_reference
from fedsift.data.planning.expected import Expected, plan_for
from fedsift.data.samples import Samples
from fedsift.maths.labelling import SMOOTHING
from fedsift.models.designs import encoder_names
from fedsift.models.embedding import Embedding
from fedsift.models.experts import Branch, Chain, Experts, has_any, trained_encoder
from fedsift.models.findings import Curve, Effects
from fedsift.models.fusion import Blend, Evidence, Forest, Linear
from fedsift.models.inputs import Inputs
from fedsift.models.stack import Alarm, Hazard, Interval
from fedsift.models.unfamiliar.detector import Detector
from fedsift.values import JOINT, Moments, Pooled, Reading, ReadingPlan, Schema, Shape, Terms

CLOSE_CALL = 0.4
"""A lead that 8 or 16 bits could overturn. They move a probability by up to about 0.15."""

Fusion = Annotated[Blend | Linear | Forest | Interval | Hazard | Alarm, Field(discriminator="kind")]


class Additive(Record):
    """The federation's additive model of one modality."""

    chain: Chain
    """Gives logits without the class prior."""
    trust: float = 1.0
    """Less than one as far as noise has blurred it."""
    curves: list[Curve] = []


class Origin(Record):
    """What it takes to fit a model to other data. Predicting needs none of it."""

    terms: Terms
    round: int = 0
    weights: dict[str, dict[str, Finite]] = {}
    """The encoders' trained weights, by part. An encoder without any says nothing."""
    pooled: dict[str, list[Pooled]] = {}
    """The sums behind each modality: the federation's, and then each group's."""
    additive: dict[str, Additive] = {}
    shared_fusion: Interval | Hazard | None = None
    """For regression and survival: what turns the additive models' scores into answers."""
    hyperparameters: dict[str, float] = {}
    effects: Effects | None = None


class Model(Record):
    schema_: Schema
    reading: Reading
    plan: ReadingPlan
    embeddings: dict[str, Embedding]
    scales: dict[str, Moments]
    """By which embeddings are standardised into features."""
    branches: list[Branch]
    fusion: Fusion
    close_call: float = 0.0
    """With a smaller lead than this, a sample's images are embedded again in 32 bits."""
    detectors: dict[str, Detector] = {}
    counts: list[int] = []
    """The site's labelled samples of each class, and last of all."""
    origin: Origin

    @classmethod
    def of(
        cls, inputs: Inputs, origin: Origin, experts: Mapping[str, Experts], fusion: Fusion
    ) -> Self:
        """The model that reads samples as `inputs` does. `experts` are by modality."""
        schema, training = inputs.schema, origin.terms.training
        modalities = sorted(inputs.samples.columns)
        branches = []
        for index, name in enumerate(encoder_names(training, modalities, origin.round)):
            encoder = None
            if name in origin.weights and fusion.reads_encoder(index):
                encoder = trained_encoder(training, schema, name, origin.weights)
            read = list(schema.modalities) if name == JOINT else [name]
            branches.append(Branch(modalities=read, encoder=encoder, experts=experts.get(name, [])))
        has_close_calls = not inputs.reading.task and _rounds_images(branches, inputs)
        return cls(
            schema_=schema,
            reading=inputs.reading,
            plan=plan_for(
                {name: schema.modalities[name] for name in modalities}, inputs.samples.plan
            ),
            embeddings={name: inputs.embedding(name) for name in modalities},
            scales=inputs.scales,
            branches=branches,
            fusion=fusion,
            close_call=CLOSE_CALL if has_close_calls else 0.0,
            origin=origin,
        )

    @property
    def modalities(self) -> list[str]:
        return list(self.embeddings)

    @property
    def classes(self) -> list[str]:
        """Only a classifier has any."""
        return [] if self.reading.task else self.schema_.classes

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: self.schema_.modalities[name] for name in self.modalities}

    @property
    def prior(self) -> Array | None:
        """The class shares that its probabilities assume, as logits, if it knows them."""
        if isinstance(self.fusion, Blend):
            return self.fusion.prior
        if not any(self.counts):
            return None
        if self.origin.terms.training.prior == "uniform":
            return np.zeros(len(self.schema_.classes))
        *counts, samples = np.add(self.counts, SMOOTHING)
        return self.schema_.labelling.logits(np.array(counts) / (samples + SMOOTHING))

    def bare(self) -> Self:
        """With only what its answers depend on."""
        detectors = self.detectors if isinstance(self.fusion, Alarm) else {}
        return self.but(origin=Origin(terms=self.origin.terms), detectors=detectors)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.bare().pack()).hexdigest()[:32]

    def expected(self, needs_labels: bool = False) -> Expected:
        return Expected(self.shapes, self.plan, needs_labels)

    def inputs(self, samples: Samples) -> Inputs:
        return Inputs(samples, self.schema_, self.reading, self.scales, self.embeddings)

    def evidence(self, inputs: Inputs, rows: Array) -> Evidence:
        if isinstance(self.fusion, Alarm):
            scores = (self.detectors[name].scores(inputs, name, rows) for name in self.modalities)
            logits = [score[:, None, None] for score in scores]
        else:
            logits = [branch.logits(inputs, rows) for branch in self.branches]
        present = [has_any(branch.modalities, inputs)[rows] for branch in self.branches]
        return Evidence(np.stack(logits, axis=1), np.stack(present, axis=1))

    def outputs(self, inputs: Inputs, rows: Array) -> Array:
        """What the fusion gives: for classes, their probabilities."""
        batches = chunks.batches(len(rows), len(self.branches) * len(self.schema_.classes))
        evidence = (self.evidence(inputs, rows[batch]) for batch in batches)
        return np.concatenate([*map(self.fusion.outputs, evidence)])

    def answers(self, inputs: Inputs, rows: Array) -> Array:
        """The outputs, with close calls on images made again in 32 bits.

        So no processor's narrow numbers tip them, and an exported model agrees.
        """
        probabilities = self.outputs(inputs, rows)
        if not self.close_call or inputs.reading.precision == "float32":
            return probabilities
        close = np.flatnonzero(self.schema_.labelling.lead(probabilities) < self.close_call)
        if len(close):
            samples = inputs.samples.take(rows[close], keep_empty=True)
            reading = inputs.reading.but(precision="float32")
            exact = replace(inputs, samples=samples, reading=reading)
            probabilities[close] = self.outputs(exact, np.arange(len(close)))
        return probabilities

    def measured(self, inputs: Inputs) -> Array:
        """The answers for labelled samples; for survival, with the events to expect of each."""
        answers = self.answers(inputs, np.arange(len(inputs.samples)))
        if not isinstance(self.fusion, Hazard):
            return answers
        return np.c_[answers, self.fusion.cumulative(answers[:, 0], inputs.truth[:, 0])]


def _rounds_images(branches: list[Branch], inputs: Inputs) -> bool:
    """Whether the branches read images that may be embedded in fewer than 32 bits.

    A user's factory does not count, since it would have to be called for a second module.
    """
    embedded = set()
    for branch in branches:
        if branch.encoder:
            embedded.update(branch.encoder.embedded)
        embedded.update(chain.modality for chains in branch.experts for chain in chains)
    has_images = any(inputs.schema.modalities[name].kind == "image" for name in embedded)
    return has_images and not is_reference(inputs.reading.embedders["image"])
