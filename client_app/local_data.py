"""A site's samples in one run, and the views of them that its parts are given."""

import logging
from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property

import numpy as np

from client_app.complete_cases import CompleteCases, complete_cases
from client_app.home import Home
from client_app.screening import Screened
from fedsift.common.records import Array
from fedsift.common.words import some
from fedsift.config.settings import listed
from fedsift.data import checks
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.inference import validation
from fedsift.models import embedders
from fedsift.models.inputs import Inputs
from fedsift.privacy.small_cells import with_usual_outcomes, without_lone_patients
from fedsift.schema import frame
from fedsift.values import Moments, Schema, Shape, Terms
from strategies.site import summaries

log = logging.getLogger("fedsift")


class LocalData:
    def __init__(self, home: Home, terms: Terms, samples: Samples | None = None) -> None:
        """By default it has the samples that the site's files hold."""
        self._home, self._terms = home, terms
        self.reading = home.policy.applied_to(terms.reading)
        self.private = set(listed(home.policy.private))
        self._as_read = home.read(self.reading) if samples is None else samples
        self.has_labels = len(self._as_read.train_rows) > 0
        self.notes: list[str] = []
        """What the owner should know of samples that are left out."""
        self.samples = self._of_listed_classes(self._as_read)
        """All of them, unscreened. Only scoring, and statistics under noise, read their values."""
        if terms.validated:
            self.samples = validation.to_score(self.samples, validation.model_in(terms))

    def of(self, samples: Samples) -> "LocalData":
        return self if samples is self.samples else LocalData(self._home, self._terms, samples)

    def within(self, schema: Schema) -> "LocalData":
        """Without the classes and modalities that the federation has not been told of yet."""
        samples, known = self.samples, set(schema.classes)
        if known.issuperset(samples.classes) and samples.columns.keys() <= schema.modalities.keys():
            return self
        samples = with_modalities(samples, schema.modalities)
        is_known = np.array([known.issuperset(labels) for labels in samples.labels], bool)
        return self.of(samples.take(np.flatnonzero(is_known & samples.present), keep_empty=True))

    def inspect(self) -> None:
        """Raise UserError if the data cannot be used as it is."""
        checks.refuse(self._home.inspect(self._as_read, self.reading))
        self._home.policy.check_private(self._as_read.columns)

    # ---- Screened samples ----

    @cached_property
    def training(self) -> Screened:
        return self._screened(self.samples.train_rows)

    @cached_property
    def unlabelled(self) -> Screened:
        return self._screened(self.samples.unlabelled_rows)

    @cached_property
    def test(self) -> Screened:
        return self._screened(self.samples.test_rows)

    @cached_property
    def complete(self) -> CompleteCases:
        return complete_cases(self.samples, self.reading.fewest("table"))

    @property
    def described(self) -> Screened:
        """What moments are made of. Only a site without labels summarises unlabelled samples."""
        if self._terms.validated:  # only their layout leaves
            return self.test
        return self.training if len(self.samples.train_rows) else self.unlabelled

    @property
    def shares_everything(self) -> bool:
        return self.training.held | self.unlabelled.held <= self.training.shareable

    def wild(self) -> dict[str, list[str]]:
        """For each modality, the channels in which a wild value was blanked."""
        labelled, unlabelled = self.training.wild, self.unlabelled.wild
        return {
            name: sorted({*labelled.get(name, ()), *unlabelled.get(name, ())})
            for name in labelled | unlabelled
        }

    # ---- As models read them ----

    def shapes(self) -> dict[str, Shape]:
        """The modalities in full, with every category. These are not sent."""
        columns = self.samples.columns
        return {name: embedders.describe(columns[name], self.reading) for name in columns}

    def schema_at_site(self, schema: Schema) -> Schema:
        """The run's schema, with the site's own scales where it has other units or finds none."""
        described = self.described
        columns = described.samples.columns
        scaled = columns | described.only(described.summarised).columns
        aligned = {name: scaled[name].aligned(schema.modalities[name]) for name in columns}
        local = summaries.channel_moments(replace(described.samples, columns=aligned))
        partial = len(self.training.samples.classes) < len(schema.classes)
        local = {name: moments.but(partial=partial) for name, moments in local.items()}

        framed = {name for name in columns if schema.modalities[name].frame_width}
        shapes = {name: schema.modalities[name].but(unit=columns[name].unit) for name in columns}
        magnifies = self.reading.task != "anomaly"
        return schema.but(
            modalities=schema.modalities | shapes,
            moments=frame.at_site(schema.moments, local, framed | self.private, magnifies),
        )

    def inputs_to_summarise(
        self, screened: Screened, modalities: Collection[str], schema: Schema
    ) -> Inputs:
        """What contributions and statistics are made of, unless noise covers them."""
        shapes = schema.modalities
        safe = [name for name in modalities if not (name in shapes and shapes[name].is_curved)]
        return Inputs(screened.summarisable(safe), self.schema_at_site(schema), self.reading)

    def inputs_to_fit(self, schema: Schema, scales: dict[str, Moments]) -> tuple[Inputs, Inputs]:
        """The labelled and the unlabelled samples that the site's own model is fitted to."""
        readable = self._readable()
        training = without_lone_patients(
            with_modalities(self.training.samples, readable), self.reading
        )
        inputs = Inputs(training, self.schema_at_site(schema), self.reading, scales)
        return inputs, inputs.of(with_modalities(self.unlabelled.samples, readable))

    def _readable(self) -> set[str]:
        """The modalities that encoders may read.

        Every part of a joint encoder learns from all that it reads, so one whose parts are sent
        reads nothing that is withheld.
        """
        training = self.training
        modalities = set(training.samples.columns)
        if self._terms.training.joint and training.shareable:
            return modalities - self.private - (training.held - training.shareable)
        return modalities

    def _screened(self, rows: Array) -> Screened:
        samples = self.samples.take(rows, keep_empty=True)
        if samples.outcomes is not None and samples.labelled.all():
            usual = with_usual_outcomes(samples, self.reading.fewest("table"))
            samples = samples.take(usual, keep_empty=True)
        return Screened(samples, self.private, self.reading)

    def _of_listed_classes(self, samples: Samples) -> Samples:
        """Without the classes that the study does not list. To refuse would give them away."""
        wanted = self._terms.privacy.classes if self._terms.privacy else []
        unlisted = set(samples.classes) - set(wanted)
        if not wanted or not unlisted:
            return samples
        if self._home.simulated_sites:
            _check_spelling(sorted(unlisted), sorted(set(wanted) - set(samples.classes)))
        rows = [row for row, labels in enumerate(samples.labels) if unlisted.isdisjoint(labels)]
        names, count = some(sorted(unlisted)), len(samples) - len(rows)
        note = f"the study lists no class {names}, so {count} samples are left out"
        log.warning("Note: %s.", note)
        self.notes.append(note)
        return samples.take(rows, keep_empty=True)


def with_modalities(samples: Samples, modalities: Collection[str]) -> Samples:
    columns = {name: column for name, column in samples.columns.items() if name in modalities}
    return replace(samples, columns=columns)


def _check_spelling(unlisted: list[str], lacking: list[str]) -> None:
    for label in unlisted:
        if near := get_close_matches(label, lacking, 1):
            raise UserError(f"Setting 'classes' has '{near[0]}'. Did you mean '{label}'?")
