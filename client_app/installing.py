"""Whether a finished model replaces the one that the site is using. Nothing of that leaves."""

import logging
from contextlib import suppress

from client_app.home import Home
from fedsift.common import files
from fedsift.data.samples import Samples
from fedsift.inference.comparing import why_worse
from fedsift.models.model import Model
from fedsift.report import write_site_report
from fedsift.storage import installed
from fedsift.storage.site import Erasures
from fedsift.storage.store import Store
from fedsift.values import Terms

log = logging.getLogger("fedsift")
_KEPT = "this model was kept"


class Installing:
    def __init__(self, home: Home, store: Store, terms: Terms, samples: Samples) -> None:
        self._home, self._store, self._terms, self._samples = home, store, terms, samples
        self._erasures = store.find(Erasures) or Erasures()
        self.is_erasing = self._erasures.applied != len(self._erasures.seals)
        """The models in the store may hold a site that has been erased since, so none can stay."""

    def objection(self, model: Model) -> str | None:
        """Why a visit should not install this model. A run's model is one that its owner wants."""
        root, samples = self._store.root, self._samples
        current = installed.in_use(root) if self._terms.standing else None
        if current is None or current.digest == model.digest:
            return None
        if installed.is_turned_down(model, root):
            return "is the one that was rolled back"
        is_held_out = len(samples.test_rows) and installed.is_scored(root)
        rows = samples.test_rows if is_held_out else samples.train_rows
        return why_worse(model, current, samples.take(rows, keep_empty=True))

    def offer(self, model: Model) -> bool:
        """Install the model, or tell the owner why not. Returns whether it is installed."""
        root = self._store.root
        if not self.is_erasing and (objection := self.objection(model)):
            self._note(f"{_KEPT}: that of the visit at {files.now()} {objection}")
            log.warning("The new model %s, so the earlier one stays in use.", objection)
            return False

        keeps_previous = not (self._home.simulated_sites or self.is_erasing)
        installed.install(model, root, keeps_previous)
        if self.is_erasing:
            installed.forget_previous(root)
            self._store.save(self._erasures.but(applied=len(self._erasures.seals)))
        return True

    def _note(self, note: str) -> None:
        path = self._store.root / "results.json"
        with suppress(FileNotFoundError, files.DamagedError):
            results = files.read_json(path)
            earlier = [text for text in results.get("notes", []) if not text.startswith(_KEPT)]
            files.write_json(path, results | {"notes": [*earlier, note]})
            write_site_report(self._store.root)
