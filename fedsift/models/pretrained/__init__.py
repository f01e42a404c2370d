"""Frozen foundation models for images, text and audio: timm, Hugging Face, or the user's own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedsift.common.records import Array
from fedsift.data.formats.images import read_pixels
from fedsift.data.formats.media import read_audio
from fedsift.errors import UserError
from fedsift.models.precision import device, reduce_precision
from fedsift.models.pretrained import audio, text, vision
from fedsift.models.pretrained.loading import identity
from fedsift.values import Kind

_LOADERS = {"image": vision.load, "text": text.load, "audio": audio.load}
_TOKENS = 1024
"""In one pass. More would leave the processor's cache."""


class Pretrained:
    """With `legacy`, it embeds as it did for the models and runs of formats 1 and 2."""

    def __init__(self, kind: Kind, name: str, reduce: bool, legacy: bool = False) -> None:
        self._kind, self.batch = kind, 4096 if kind == "text" else 32
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # layers that a checkpoint lacks must be equal at every site
                self.loaded = loaded = _LOADERS[kind](name, legacy)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"The {kind} embedder '{name}' cannot be loaded: {_why(error)}"
            ) from None
        self.identity = identity(loaded, legacy)
        loaded.module.eval().requires_grad_(False).to(device())
        self._autocast = reduce_precision(loaded.module, by_row=kind == "text") if reduce else None
        probe = _probe(kind, loaded.preprocessing.get("side", 0))
        self.width = self._run(loaded.split([probe]) if kind == "text" else probe).shape[1]

    def embed(self, values: Sequence[Any]) -> Array:
        """Nothing is padded to fit a batch, so no sample depends on its neighbours."""
        if self._kind == "text":
            return self._texts(values)
        preprocessing = self.loaded.preprocessing
        if self._kind == "audio":
            sounds = (read_audio(sound, preprocessing["rate"]) for sound in values)
            return np.concatenate([self._run(sound) for sound in sounds])

        def read(image: Any) -> Array:
            return read_pixels(image, preprocessing["side"])

        if device().type != "cpu":
            return self._run(np.array(_on_each_core(read, values)))
        return np.concatenate(_on_each_core(lambda image: self._run(read(image)[None]), values))

    def _texts(self, texts: Sequence[str]) -> Array:
        """Each distinct text once, together with others of just as many tokens."""
        distinct, by_length = list(dict.fromkeys(texts)), defaultdict(list)
        pieces = self.loaded.split(distinct)
        for at, piece in enumerate(pieces):
            by_length[_TOKENS if isinstance(piece, str) else len(piece)].append(at)
        batches = [
            rows[start : start + step]
            for length, rows in sorted(by_length.items(), reverse=True)
            for step in [max(1, _TOKENS // max(length, 1))]
            for start in range(0, len(rows), step)
        ]
        inputs = ([pieces[at] for at in batch] for batch in batches)
        found = (
            _on_each_core(self._run, inputs) if device().type == "cpu" else map(self._run, inputs)
        )
        order = {
            distinct[at]: row for row, at in enumerate(at for batch in batches for at in batch)
        }
        return np.concatenate([*found])[[order[text] for text in texts]]

    @torch.inference_mode()
    def _run(self, batch: Any) -> Array:
        if self._kind == "image":
            mean, std = (np.array(self.loaded.preprocessing[k], "f4") for k in ("mean", "std"))
            normalised = (batch.astype("f4") / 255 - mean) / std
            batch = torch.from_numpy(normalised).permute(0, 3, 1, 2).contiguous().to(device())
        with torch.autocast(device().type, self._autocast, enabled=self._autocast is not None):
            return self.loaded.forward(batch).flatten(1).float().cpu().numpy()


def _on_each_core(work: Callable[[Any], Array], items: Iterable[Any]) -> list[Array]:
    """One item per core stays in that core's cache, and no core waits for another."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return [*pool.map(work, items)]
    finally:
        torch.set_num_threads(threads)


def _why(error: Exception) -> str:
    said = str(error) or type(error).__name__
    if "gated" in said.lower():
        remedy = "Accept its terms on huggingface.co, and set HF_TOKEN at each site."
    elif "state_dict" in said or "argument" in said:
        remedy = "Give the arguments that its model card names, as in NAME?init_values=1e-5."
    else:
        remedy = "Check the name and the connection, or give a local folder."
    return f"{said.splitlines()[0]}\n{remedy}"


def _probe(kind: Kind, side: int) -> Any:
    """A fixed input with detail at many scales."""
    random = np.random.RandomState(0)
    if kind != "image":
        return (
            "Is this 1 sentence? Yes, and it will do." if kind == "text" else random.randn(8000) / 9
        )
    layers = [Image.fromarray(random.randint(0, 256, (n, n, 3), "u1")) for n in (3, 8, 24, 64)]
    mixed = np.mean([np.array(layer.resize((side, side))) for layer in layers], axis=0)
    return (2 * mixed - 128).clip(0, 255)[None]
