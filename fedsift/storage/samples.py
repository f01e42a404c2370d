"""The samples that a program has added to a site's store, as files that a site reads.

Each call adds one small file, named by the number of its first sample. They are merged into one
when they are next read, or have become many.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from filelock import FileLock

from fedsift.common import files
from fedsift.common.records import Array
from fedsift.errors import UserError

Batch: TypeAlias = dict[str, Array] | pd.DataFrame
"""An array for each modality, or a table of texts. Either has a `label`, which may be empty."""
_MOST_PARTS = 500


class KeptSamples:
    def __init__(self, store: Path) -> None:
        self._merged, self._added = store / "samples", store / "samples-added"
        self._lock = FileLock(store / ".samples.lock")

    def __len__(self) -> int:
        with self._lock:
            if parts := self._parts():
                return _span(parts[-1]).stop
            merged = self._merged_file()
            return _length(_load(merged)) if merged else 0

    def add(self, batch: Batch) -> range:
        """Returns the samples' numbers."""
        with self._lock:
            parts, first = self._parts(), len(self)
            earlier = parts[-1] if parts else self._merged_file()
            last = _load(earlier) if earlier else batch
            _joined([_head(last), _head(batch)])  # raises if they do not go together
            has_news = not set(batch) <= set(last)
            if len(parts) >= _MOST_PARTS or has_news:
                _joined([_head(self.load()), _head(batch)])
            numbers = range(first, first + _length(batch))
            _save(self._added / f"{numbers.start:012}-{numbers.stop:012}", batch)
            return numbers

    def relabel(self, rows: list[int], labels: Array) -> None:
        with self._lock:
            batch = self.load()
            texts = np.array(batch["label"], "O")
            texts[rows] = labels
            batch["label"] = texts.astype(str)
            _save(self._merged / "samples", batch)

    def load(self) -> Batch:
        return _load(self.path())

    def path(self) -> Path:
        """The one file that holds them all."""
        with self._lock:
            merged, parts = self._merged_file(), self._parts()
            if not (merged or parts):
                raise UserError("The site has no samples yet. Add some first.")
            if parts:
                batches = [_load(merged)] if merged else []
                held = sum(map(_length, batches))  # a crash may have left parts that are merged
                batches += [_load(part) for part in parts if _span(part).start >= held]
                _save(self._merged / "samples", _joined(batches))
                for part in parts:
                    part.unlink()
            return next(self._merged.glob("samples.*"))

    def _merged_file(self) -> Path | None:
        return next(self._merged.glob("samples.*"), None)

    def _parts(self) -> list[Path]:
        return sorted(self._added.glob("[0-9]*"))


def _span(part: Path) -> range:
    return range(*map(int, part.stem.split("-")))


def _length(batch: Batch) -> int:
    return len(batch["label"])


def _head(batch: Batch) -> Batch:
    if isinstance(batch, pd.DataFrame):
        return batch[:1]
    return {name: array[:1] for name, array in batch.items()}


def _save(stem: Path, batch: Batch) -> None:
    if isinstance(batch, pd.DataFrame):
        files.write(stem.with_suffix(".csv"), batch.to_csv(index=False))
        return
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **batch)
    files.write(stem.with_suffix(".npz"), content.getvalue())


def _load(path: Path) -> Batch:
    if path.suffix == ".csv":
        return pd.read_csv(path, dtype=str, keep_default_na=False, skip_blank_lines=False)
    with np.load(path) as arrays:
        return dict(arrays)


def _joined(batches: list[Batch]) -> Batch:
    """A modality or a column that some samples lack is a gap in those."""
    frames = [batch for batch in batches if isinstance(batch, pd.DataFrame)]
    by_name = [batch for batch in batches if isinstance(batch, dict)]
    if frames and by_name:
        raise UserError("The site's samples must all be data frames, or all be arrays.")
    if frames:
        return pd.concat(frames, ignore_index=True)
    names = dict.fromkeys(name for batch in by_name for name in batch)
    return {name: _joined_arrays(name, by_name) for name in names}


def _joined_arrays(name: str, batches: list[dict[str, Array]]) -> Array:
    first, *others = (batch[name] for batch in batches if name in batch)
    for other in others:
        if other.shape[1:] != first.shape[1:]:
            raise UserError(
                f"A sample of '{name}' has the shape {other.shape[1:]}, and those before it"
                f" {first.shape[1:]}. Give arrays with one sample in each row."
            )

    def gaps(batch: Mapping[str, Array]) -> Array:
        shape = len(batch["label"]), *first.shape[1:]
        return np.full(shape, "") if first.dtype.kind == "U" else np.full(shape, np.nan, "f4")

    return np.concatenate([batch[name] if name in batch else gaps(batch) for batch in batches])
