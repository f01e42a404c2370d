"""Frozen foundation models for images, text and audio: timm, Hugging Face, or the user's own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedsift.common.records import Array
from fedsift.common.references import is_reference
from fedsift.data.formats.images import read_pixels
from fedsift.data.formats.media import read_audio
from fedsift.errors import UserError
from fedsift.models.precision import device, reduce_precision
from fedsift.models.pretrained import audio, format_1, text, vision
from fedsift.models.pretrained.loading import Loaded, identity
from fedsift.values import RULES, Kind

_LOADERS = {"image": vision.load, "text": text.load, "audio": audio.load}
_BATCH_TOKENS = 1024
"""Tokens in one forward pass. More would not fit the processor's cache."""


class Pretrained:
    """A frozen model that embeds one kind of data.

    With `reduce`, it computes in 16 or 8 bits where that is faster. `rules` is `Reading.rules`.
    """

    def __init__(self, kind: Kind, name: str, reduce: bool, rules: int = RULES) -> None:
        self._kind = kind
        self.batch = 4096 if kind == "text" else 32
        if rules == 0:
            load, identify = format_1.load, format_1.identity
        else:
            load, identify = _load, identity
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # layers that a checkpoint lacks must be equal at every site
                self.loaded = load(kind, name)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"The {kind} embedder '{name}' cannot be loaded: {_with_remedy(error)}"
            ) from None
        self.identity = identify(self.loaded)
        module = self.loaded.module
        module.eval().requires_grad_(False).to(device())
        self._autocast = reduce_precision(module, by_row=kind == "text") if reduce else None
        self.width = self._run(self._probe()).shape[1]

    def embed(self, values: Sequence[Any]) -> Array:
        """Embed samples as (n, width). None is padded to fit a batch, so none affects another."""
        if self._kind == "text":
            return self._embed_texts(values)
        preprocessing = self.loaded.preprocessing
        if self._kind == "audio":
            sounds = (read_audio(sound, preprocessing["rate"]) for sound in values)
            return np.concatenate([self._run(sound) for sound in sounds])

        def read(image: Any) -> Array:
            return read_pixels(image, preprocessing["side"])

        if device().type != "cpu":
            return self._run(np.array(_map_over_cores(read, values)))
        return np.concatenate(_map_over_cores(lambda image: self._run(read(image)[None]), values))

    def _embed_texts(self, texts: Sequence[str]) -> Array:
        """Embed each distinct text once, in batches of texts with equally many tokens."""
        distinct = list(dict.fromkeys(texts))
        tokenised = self.loaded.split(distinct)
        batches = _batches_by_length(tokenised)
        inputs = ([tokenised[index] for index in batch] for batch in batches)
        if device().type == "cpu":
            outputs = _map_over_cores(self._run, inputs)
        else:
            outputs = [self._run(batch) for batch in inputs]
        row_of = {distinct[index]: row for row, index in enumerate(chain(*batches))}
        return np.concatenate(outputs)[[row_of[text] for text in texts]]

    @torch.inference_mode()
    def _run(self, batch: Any) -> Array:
        if self._kind == "image":
            mean = np.array(self.loaded.preprocessing["mean"], "f4")
            std = np.array(self.loaded.preprocessing["std"], "f4")
            normalised = (batch.astype("f4") / 255 - mean) / std
            batch = torch.from_numpy(normalised).permute(0, 3, 1, 2).contiguous().to(device())
        with torch.autocast(device().type, self._autocast, enabled=self._autocast is not None):
            return self.loaded.forward(batch).flatten(1).float().cpu().numpy()

    def _probe(self) -> Any:
        """A fixed first input, which tells the width and calibrates any 8-bit layers."""
        if self._kind == "text":
            return self.loaded.split(["Is this 1 sentence? Yes, and it will do."])
        random = np.random.RandomState(0)
        if self._kind == "audio":
            return random.randn(8000) / 9
        # Noise at several scales, so that the image has both coarse and fine detail.
        side = self.loaded.preprocessing["side"]
        layers = [Image.fromarray(random.randint(0, 256, (n, n, 3), "u1")) for n in (3, 8, 24, 64)]
        mixed = np.mean([np.array(layer.resize((side, side))) for layer in layers], axis=0)
        return (2 * mixed - 128).clip(0, 255)[None]


def _load(kind: Kind, name: str) -> Loaded:
    loaded = _LOADERS[kind](name)
    if is_reference(name):
        loaded.preprocessing["factory"] = name  # so that it is part of the identity
    return loaded


def _batches_by_length(tokenised: list[Any]) -> list[list[int]]:
    """Group the indices of equally long texts, longest first. An untokenised text goes alone."""
    by_length = defaultdict(list)
    for index, tokens in enumerate(tokenised):
        length = _BATCH_TOKENS if isinstance(tokens, str) else len(tokens)
        by_length[length].append(index)
    batches = []
    for length, indices in sorted(by_length.items(), reverse=True):
        size = max(1, _BATCH_TOKENS // max(length, 1))
        batches += [indices[start : start + size] for start in range(0, len(indices), size)]
    return batches


def _map_over_cores(work: Callable[[Any], Array], items: Iterable[Any]) -> list[Array]:
    """Run `work` with one item per core: it stays in that core's cache, and no core waits."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(threads)


def _with_remedy(error: Exception) -> str:
    """The first line of a loading error, and what to do about it."""
    message = str(error) or type(error).__name__
    if "gated" in message.lower():
        remedy = "Accept its terms on huggingface.co, and set HF_TOKEN at each site."
    elif "state_dict" in message or "argument" in message:
        remedy = "Give the arguments that its model card names, as in NAME?init_values=1e-5."
    else:
        remedy = "Check the name and the connection, or give a local folder."
    return f"{message.splitlines()[0]}\n{remedy}"
