"""`fedsift.Site`: a site as a program on the device sees it."""

import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.api import adapting, batches, runs, studies
from fedsift.common import chunks, files
from fedsift.config.policy import Policy
from fedsift.data.samples import Samples
from fedsift.deploy.credentials import Bundle
from fedsift.errors import RunError, UserError
from fedsift.inference import asking
from fedsift.inference.predictor import Predictions, Predictor, read_labelled
from fedsift.models.model import Model
from fedsift.storage import installed
from fedsift.storage.models import open_model, write_card
from fedsift.storage.samples import KeptSamples

log = logging.getLogger("fedsift")
_PathLike = str | os.PathLike[str]
_BUSY = "is in use by another program, or by `fedsift join`. Stop that one."


class Site:
    """Samples and the model are kept in the site's store, so they outlive the program.

    `bundle` is the site's folder from `fedsift provision`. `model` is a folder to start from while
    the store has none. Other keywords are the owner's settings, as for `fedsift join --set`.
    """

    def __init__(
        self,
        bundle: _PathLike,
        *,
        store: _PathLike | None = None,
        model: _PathLike | None = None,
        **settings: Any,
    ) -> None:
        self._bundle = Path(bundle).absolute()
        self.name = Bundle.read(self._bundle / "site.json").name
        self.store = Path(store).absolute() if store else self._bundle / "store"
        self._owners = studies.config_from(settings) | {"sample": "row"}
        self._policy = Policy.parse(self._owners)
        files.keep_private(self.store)
        self._samples = KeptSamples(self.store)
        self._opened: tuple[object, Predictor] | None = None
        if model and not installed.in_use(self.store):
            installed.install(open_model(Path(model)), self.store)

    def __len__(self) -> int:
        return len(self._samples)

    def __bool__(self) -> bool:
        return True

    @property
    def classes(self) -> list[str]:
        return self._predictor().classes

    # ---- Samples ----

    def add(self, data: Any, label: Any = None, *, labels: Any = None) -> list[int]:
        """Keep samples, and return their numbers. `label` is one for all, or one for each.

        `data` is a dict of arrays or a data frame, which may hold the `label` itself. Once there is
        a model, it may be anything that `predict` takes.
        """
        given = label if labels is None else labels
        batch = batches.batch_of(data, given, installed.in_use(self.store))
        return list(self._samples.add(batch))

    def label(self, numbers: int | Iterable[int], labels: Any) -> None:
        """Give labels to samples that were added: one for all, or one for each."""
        rows = self._rows(numbers)
        self._samples.relabel(rows, batches.label_texts(labels, len(rows)))

    def samples(self, numbers: int | Iterable[int]) -> dict[str, Any] | pd.DataFrame:
        """These samples as they are kept, to show to whoever labels them."""
        kept, rows = self._samples.load(), self._rows(numbers)
        if isinstance(kept, pd.DataFrame):
            return kept.iloc[rows]
        return {name: array[rows] for name, array in kept.items()}

    def to_label(self, count: int = 10) -> list[int]:
        """The numbers of the unlabelled samples from whose labels the model would learn most."""
        if not isinstance(count, int | np.integer) or count < 1:
            raise UserError(f"to_label takes how many samples to ask for, and not {count!r}.")
        model = self._model()
        samples = self._read(model)
        labels = np.array(self._samples.load()["label"], "U")[: len(samples)]
        rows = chunks.some(np.flatnonzero(labels == ""), asking.CELLS_PER_CANDIDATE)
        if not len(rows):
            return []
        chosen = asking.most_worth_labelling(model, samples.take(rows, keep_empty=True), count)
        return list(rows[chosen].tolist())

    # ---- The model ----

    def fit(self, **settings: Any) -> None:
        """Fit the model to all the samples, with no network. They may have classes that it lacks.

        With no model yet, the site trains alone, under these settings of a study.
        """
        with files.locked(self.store, _BUSY):
            model = installed.in_use(self.store)
            if model and settings:
                raise UserError(
                    "The site has a model, whose settings hold. Call fit() without any."
                )
            model = model or self._trained_alone(settings)
            samples = self._read(model)
            fitted, fitted_to, notes = adapting.adapted(model, samples, were_chosen=True)
            if lent := asking.with_lent_labels(fitted, samples):
                fitted = adapting.adapted(model, lent, were_chosen=True).model
            installed.install(fitted, self.store)
            write_card(fitted, self.store / "model", [f"{fitted_to} at the site {self.name}."])
        for note in notes:
            log.info("Note: %s", note)

    def predict(self, data: Any, **options: Any) -> Predictions:
        """As the result of `fedsift.load` does, with the latest model."""
        return self._predictor().predict(data, **options)

    def sync(self, wait: float = 20.0) -> bool:
        """Visit the standing federation. False if that failed for now, as with no link.

        It waits so many seconds for the coordinator. A refusal raises UserError.
        """
        from client_app.app import app
        from fedsift.deploy import site

        data = self._samples.path()
        before = installed.in_use(self.store)
        try:
            with site.caller(self._bundle, data, self.store, self._owners, app, True) as caller:
                caller.visit(patience=wait)
        except RunError as error:
            log.warning("%s", error)
            return False
        if before and not set(before.classes) <= set(self._model().classes):
            self.fit()  # a class stays at the site until it has samples enough to be shared
        return True

    def _trained_alone(self, settings: Mapping[str, Any]) -> Model:
        config = {"rounds": 0, "sample": "row", **studies.config_from(settings)}
        with tempfile.TemporaryDirectory(dir=self.store) as out:
            runs.run(None, config | {"data": str(self._samples.path()), "out": out})
            (folder,) = Path(out).glob("sites/*/model")
            return open_model(folder)

    def _read(self, model: Model) -> Samples:
        reading = self._policy.applied_to(model.reading)
        return read_labelled(self._samples.path(), model.but(reading=reading), may_add_classes=True)

    def _rows(self, numbers: int | Iterable[int]) -> list[int]:
        rows = list(numbers) if isinstance(numbers, Iterable) else [numbers]
        count = len(self)
        for row in rows:
            if not isinstance(row, int | np.integer) or not 0 <= row < count:
                raise UserError(f"The site has no sample {row!r}. They run from 0 to {count - 1}.")
        return rows

    def _model(self) -> Model:
        self._require_model()
        return open_model(self.store / "model")

    def _predictor(self) -> Predictor:
        """It is opened again once a visit or a rollback has replaced it."""
        status = self._require_model().stat()
        stamp = status.st_ino, status.st_mtime_ns
        if self._opened is None or self._opened[0] != stamp:
            self._opened = stamp, Predictor(self.store / "model")
        return self._opened[1]

    def _require_model(self) -> Path:
        manifest = self.store / "model" / "model.json"
        if not manifest.exists():
            raise UserError("The site has no model yet. Call sync() or fit() first.")
        return manifest
