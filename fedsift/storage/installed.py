"""The model that a site uses, and the one before it.

STORE/model, results.json, report.html     in use
STORE/previous/                            the same three, for `fedsift rollback`
STORE/rolled-back                          the digest of a model that its owner has turned down
STORE/provisional                          the model is from a first enrolment, and is not kept
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedsift.common import files
from fedsift.errors import UserError
from fedsift.models.model import Model
from fedsift.storage.models import open_model, save_model

_BESIDE = ("model/model-card.md", "results.json", "report.html")


class _Version(NamedTuple):
    model: Model
    texts: dict[str, bytes]

    def save(self, folder: Path) -> None:
        save_model(self.model, folder / "model")
        for name in _BESIDE:
            if name in self.texts:
                files.write(folder / name, self.texts[name])
            elif not name.startswith("model/"):
                (folder / name).unlink(missing_ok=True)


def in_use(store: Path) -> Model | None:
    """None if there is none, or it is damaged."""
    with suppress(UserError):
        return open_model(store / "model")
    return None


def install(model: Model, store: Path, keeps_previous: bool = True) -> None:
    """Put a model to use. The one that it replaces is kept, with its scores."""
    current, provisional = _version_in(store), store / "provisional"
    if current and current.model.digest != model.digest:
        if keeps_previous and not provisional.exists():
            current.save(store / "previous")
        _Version(model, {}).save(store)
    else:
        save_model(model, store / "model")
    provisional.unlink(missing_ok=True)


def install_first(model: Model, store: Path) -> None:
    """Give a store that has no model one to use until its run closes."""
    files.write(store / "provisional", b"")
    save_model(model, store / "model")


def is_scored(store: Path) -> bool:
    """Whether the model in use had test samples held out. One from `Site.fit` has seen them all."""
    return (store / "results.json").exists()


def forget_previous(store: Path) -> None:
    shutil.rmtree(store / "previous", ignore_errors=True)


def is_turned_down(model: Model, store: Path) -> bool:
    marker = store / "rolled-back"
    return marker.exists() and marker.read_bytes() == model.digest.encode()


def roll_back(store: Path) -> None:
    """Swap the two models. Each is replaced in one step, so a program may load it meanwhile."""
    previous = _version_in(store / "previous")
    if previous is None:
        raise UserError(f"{store} has no earlier model. Give a site's store that has had two.")
    current = _version_in(store)
    if current:
        files.write(store / "rolled-back", current.model.digest)
    previous.save(store)
    if current:
        current.save(store / "previous")


def _version_in(folder: Path) -> _Version | None:
    model = in_use(folder)
    texts = {name: (folder / name).read_bytes() for name in _BESIDE if (folder / name).exists()}
    return _Version(model, texts) if model else None
