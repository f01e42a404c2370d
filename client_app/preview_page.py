"""A preview as a page for whoever must approve the study: words, and small tables."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

import numpy as np

from client_app.preview import Item, Preview
from fedsift.common import words
from fedsift.common.words import counted, printable, some
from fedsift.config.settings import Layout
from fedsift.privacy.small_cells import VALUES_PER_NUMBER, headcounts
from fedsift.storage.site import study_id

_MOST_ROWS = 40
"""Of a table, unless all is asked for."""


class Page:
    def __init__(self, preview: Preview, full: bool) -> None:
        self._preview, self._full = preview, full
        self._terms, self._profile = preview.terms, preview.profile
        self._data = preview.site.data

    def __str__(self) -> str:
        sections = {
            "The study": self._study(),
            "This site": self._site(),
            "Names that would leave": self._names(),
            "Numbers that would leave": self._numbers(),
            "Numbers that depend on the other sites": self._later(),
        }
        blocks = [f"What would leave {printable(self._profile.name)}. Nothing has been sent."]
        for title, section in sections.items():
            blocks += [f"{title}\n{'-' * len(title)}", *section]
        if self._full:
            blocks += ["In full\n-------", *self._in_full()]
        return "\n\n".join([*blocks, f"The study's ID is {study_id(self._terms)}."])

    def _study(self) -> Iterator[str]:
        terms, privacy = self._terms, self._terms.privacy
        rounds = f"up to {terms.rounds}" if terms.rounds else "no"
        standing = ", as a standing federation" if terms.standing else ""
        seen = "only totals over the sites" if terms.masked else "this site's own numbers"
        noise = "with no noise"
        if privacy and privacy.epsilon:
            noise = f"with noise for epsilon {privacy.epsilon:g} and delta {privacy.delta:g}"
        text = (
            f"It runs {terms.strategy!r} with {rounds} rounds of training{standing}. The"
            f" coordinator would learn {seen}, {noise}. The other sites would learn sums."
        )
        if terms.validated:
            text += " Nothing is trained: the site scores a model that comes with the study."
        layout = {name: getattr(self._data.reading, name) for name in Layout.model_fields}
        if given := [_setting(name, value) for name, value in layout.items() if value]:
            text += f" It reads the data with {'; '.join(given)}."
        yield _paragraph(text)

    def _site(self) -> Iterator[str]:
        data, samples = self._data, self._data.samples
        held = counted(len(samples.train_rows), "labelled sample")
        text = (
            f"It has {held} to train on, {len(samples.unlabelled_rows)} without a label and"
            f" {len(samples.test_rows)} to test on."
        )
        if samples.groups:
            text += f" They are of {counted(len(np.unique(samples.units)), 'patient')}."
        else:
            text += (
                " Each counts as one patient. If a patient may have several, set group-column to"
                " the column that says whose they are."
            )
        if data.private:
            text += f" Nothing but the shape leaves of {some(sorted(data.private))}."
        yield _paragraph(text)
        notes = [*data.notes, *(problem.cause for problem in samples.problems)]
        yield from (_paragraph(f"Note: {note.rstrip('.')}.") for note in notes[:_MOST_ROWS])

    def _names(self) -> Iterator[str]:
        profile = self._profile
        counts = "" if self._terms.privacy else ", those three counts"
        yield _paragraph(f"The site's name{counts}, and these. No identifier or file name leaves.")
        samples = self._data.training.samples
        signed = {item.label for item in self._preview.items}
        rows = [["class", "patients to train on", "what leaves"]]
        for label in profile.classes:
            has_it = np.array([label in labels for labels in samples.labels], bool)
            leaves = "its name, count and mean" if label in signed else "its name"
            if self._terms.is_summed:
                leaves = "a part of the totals"
            rows.append([label, str(headcounts(has_it, samples.units)), leaves])
        if profile.classes:
            yield self._table(rows)
        for name in profile.modalities:
            yield self._columns(name)

    def _columns(self, modality: str) -> str:
        shape, described = self._profile.modalities[modality], self._data.described
        if not shape.channels:
            return _paragraph(f"{modality!r}, which is {shape.kind}.")
        moments = None if self._terms.privacy else self._profile.moments.get(modality)
        if moments is None:
            return _paragraph(f"{modality!r}, with {some(shape.channels, _MOST_ROWS)}.")
        samples = described.only([modality])
        patients = headcounts(samples.columns[modality].known, samples.patients(shape.kind))
        rows = [[f"column of {modality}", "patients", "mean", "deviation"]]
        for index, channel in enumerate(shape.channels):
            figures = [f"{moments.mean[index]:.6g}", f"{moments.variance[index] ** 0.5:.6g}"]
            rows.append(
                [channel, str(patients[index]), *(figures if patients[index] else ["", ""])]
            )
        return self._table(rows)

    def _numbers(self) -> Iterator[str]:
        items = self._preview.items
        numbers: Counter[tuple[str, str, int]] = Counter()
        for item in items:
            numbers[item.modality, item.about, self._patients(item)] += item.numbers
        rows = [["of", "what", "numbers", "patients behind each"]]
        for (modality, about, patients), count in numbers.items():
            rows.append([modality or "the site", about, str(count), str(patients)])
        yield self._table(rows) if items else "None: the site is too small. It still gets a model."
        for modality in sorted(self._profile.modalities.keys() - self._data.private):
            yield _paragraph(self._limits(modality))
        yield _paragraph(
            "The site stands in for the federation here. In a run the numbers differ, and a larger"
            " federation may ask for a table's gradients too, within the same limits."
        )

    def _patients(self, item: Item) -> int:
        if self._terms.noised:
            samples = self._data.samples
            return len(np.unique(samples.units[samples.train_rows]))
        described = self._data.described
        if item.modality not in described.shareable:
            return len(np.unique(described.samples.units))
        samples = described.only([item.modality])
        column = samples.columns[item.modality]
        is_behind = column.present
        if item.label:
            is_behind = is_behind & [item.label in labels for labels in samples.labels]
        return int(headcounts(is_behind, samples.patients(column.kind)))

    def _limits(self, modality: str) -> str:
        if self._terms.noised:
            return f"Noise is added to every number of {modality!r}, so that no one patient shows."
        fewest = self._data.reading.fewest(self._profile.modalities[modality].kind)
        text = (
            f"A number about one class, column or category of {modality!r} is a sum over the"
            f" patients who have it, and leaves only if they are at least {fewest}."
        )
        allowed = self._preview.site.allowance.room("")[modality].total
        if allowed < math.inf:
            text += (
                f" Its rows hold {allowed * VALUES_PER_NUMBER:.0f} values, so no more than"
                f" {math.floor(allowed)} numbers leave in all. Those are too few to work them out."
            )
        return text

    def _later(self) -> Iterator[str]:
        terms, tested = self._terms, len(np.unique(self._data.test.samples.units))
        if terms.noised and terms.standing:
            yield "None."
        elif terms.noised:
            yield "How many test samples the shared model gets right and wrong, under noise."
        elif terms.reading.task == "anomaly":
            yield _paragraph(
                "How many training samples lie at each distance from a model of the first few."
                f" Then counts of alarms, over {counted(tested, 'test patient')}."
            )
        elif terms.reading.task:
            yield f"Sums of the model's errors, over {counted(tested, 'test patient')}."
        else:
            yield _paragraph(
                "Counts and losses that say how well the others' sums fit, each summed over the"
                " training samples. Then counts of right and wrong answers, by class and by how"
                f" sure the model was, over {counted(tested, 'test patient')}."
            )
        if terms.subgroups:
            yield _paragraph(
                f"Sums of errors by {some(terms.subgroups)}, for each subgroup of ten or more."
            )
        if terms.rounds and terms.plan.upload != "never":
            yield _paragraph(
                "In each round a loss and a score, and when the site is chosen, the change in an"
                " encoder that it has trained without its small classes. Samples can sometimes be"
                " worked out from such changes. By default sift asks for none of a table."
            )

    def _in_full(self) -> Iterator[str]:
        yield _paragraph(f"The terms are {self._terms.model_dump_json(exclude_defaults=True)}")
        for name, shape in self._profile.modalities.items():
            yield _paragraph(f"{name!r} is {shape.model_dump_json(exclude_defaults=True)}")
        for item in self._preview.items:
            title = f"{item.modality or 'the site'}: {item.about}{item.detail}"
            rows = np.atleast_2d(item.values)
            rows = rows.reshape(len(rows), -1)
            lines = (" ".join(f"{value:.6g}" for value in row) for row in rows)
            yield "\n  ".join([printable(title), *lines])

    def _table(self, rows: list[list[str]]) -> str:
        hidden = 0 if self._full else max(len(rows) - 1 - _MOST_ROWS, 0)
        text = textwrap.indent(words.table(rows[: len(rows) - hidden]), "  ")
        return f"{text}\n  and {hidden} more, which --full lists" if hidden else text


def _setting(name: str, value: object) -> str:
    text = ",".join(value) if isinstance(value, list) else str(value).lower()
    return f"{name.replace('_', '-')}={text}"


def _paragraph(text: str) -> str:
    return textwrap.fill(printable(text), 100)
