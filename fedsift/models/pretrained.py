"""Frozen foundation models for images, text and audio: timm, Hugging Face, or the user's own.

An image's embedding is the model's pooled output followed by the mean over positions at half,
three quarters and all of its depth. The middle layers hold the texture that matters in medical
images and that the last layer has learned to ignore.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from fedsift.data.media import read_audio, read_pixels
from fedsift.errors import UserError, nearest
from fedsift.models.precision import device, reduce_precision
from fedsift.protocol import Kind
from fedsift.records import Array
from fedsift.references import is_reference, resolve

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_DEPTHS = (0.5, 0.75, 1.0)


class Loaded(NamedTuple):
    module: nn.Module
    preprocessing: dict[str, Any]
    forward: Callable[[Any], Tensor]
    """From a batch of normalised images, one text or one waveform to (n, width)."""


class Pretrained:
    batch = 32

    def __init__(self, kind: Kind, name: str, reduce: bool) -> None:
        self._kind = kind
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # layers that a checkpoint lacks must be equal at every site
                module, self._preprocessing, self._forward = _load(kind, name)
        except (OSError, ValueError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise UserError(
                f"The {kind} embedder '{name}' cannot be loaded: {cause}\nCheck the name and the"
                " connection, or give a local folder."
            ) from None
        digest = hashlib.sha256(json.dumps(self._preprocessing, sort_keys=True).encode())
        for tensor in module.state_dict().values():
            digest.update(tensor.detach().float().cpu().contiguous().numpy())
        self.identity = digest.hexdigest()[:16]
        module.eval().requires_grad_(False).to(device())
        self._autocast = reduce_precision(module) if reduce else None
        self.width = self._run(_probe(kind, self._preprocessing.get("side", 0))).shape[1]

    def embed(self, values: Sequence[Any]) -> Array:
        """Texts and sounds go one by one: padding would make a sample depend on its batch."""
        if self._kind == "text":
            return np.concatenate([self._run(text) for text in values])
        if self._kind == "audio":
            rate = self._preprocessing["rate"]
            return np.concatenate([self._run(read_audio(sound, rate)) for sound in values])
        read = partial(read_pixels, side=self._preprocessing["side"])
        threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(
                threads, initializer=torch.set_num_threads, initargs=(1,)
            ) as pool:
                if device().type != "cpu":
                    return self._run(np.array([*pool.map(read, values)]))
                # One image per core stays in that core's cache, and no core waits for another.
                return np.concatenate([*pool.map(lambda v: self._run(read(v)[None]), values)])
        finally:
            torch.set_num_threads(threads)

    @torch.inference_mode()
    def _run(self, batch: Any) -> Array:
        if self._kind == "image":
            mean, std = (np.array(self._preprocessing[key], "f4") for key in ("mean", "std"))
            normalised = (batch.astype("f4") / 255 - mean) / std
            batch = torch.from_numpy(normalised).permute(0, 3, 1, 2).contiguous().to(device())
        with torch.autocast(device().type, self._autocast, enabled=self._autocast is not None):
            return self._forward(batch).flatten(1).float().cpu().numpy()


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


def _load(kind: Kind, name: str) -> Loaded:
    folder = Path(name).expanduser()
    if is_reference(name):
        return _from_factory(kind, name)
    if kind == "text":
        return _text(str(folder))
    if kind == "audio":
        return _audio(str(folder))
    if folder.is_dir():
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        return _timm(f"local-dir:{folder}") if "architecture" in config else _vision(str(folder))
    if "/" in name and not name.startswith("timm/"):
        return _vision(name)
    return _timm(timm_name(name))


def timm_name(name: str) -> str:
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        hint = nearest(name, timm.list_models())
        raise UserError(f"timm has no model '{name}'. Did you mean '{hint}'?")
    return name


def _from_factory(kind: Kind, reference: str) -> Loaded:
    module = resolve(reference)()
    if not isinstance(module, nn.Module):
        raise UserError(f"'{reference}' must return a torch.nn.Module.")
    if kind == "text":
        return Loaded(module, {}, lambda text: module([text]))
    if kind == "audio":
        rate = {"rate": getattr(module, "sampling_rate", 16_000)}
        return Loaded(module, rate, lambda sound: module(Tensor(sound)[None].to(device())))
    scaling = {k: np.ravel(getattr(module, k, v)).tolist() for k, v in IMAGENET.items()}
    return Loaded(module, {"side": getattr(module, "image_size", 224), **scaling}, module)


def _timm(name: str) -> Loaded:
    import timm

    model: Any = timm.create_model(name, pretrained=True, num_classes=0)
    config = model.pretrained_cfg
    preprocessing = {"side": config["input_size"][-1], "mean": config["mean"], "std": config["std"]}

    def forward(images: Tensor) -> Tensor:
        if not hasattr(model, "forward_intermediates"):
            return model(images)
        last, layers = model.forward_intermediates(images)
        return across_depth(model.forward_head(last, pre_logits=True), layers)

    return Loaded(model, preprocessing, forward)


def _vision(name: str) -> Loaded:
    from transformers import ImageProcessingMixin

    model = _model(name)
    model = getattr(model, "vision_model", model)
    config = _cached_first(ImageProcessingMixin.get_image_processor_dict, name)[0]
    size = config.get("crop_size") or config.get("size") or 224
    preprocessing = {
        "side": size if isinstance(size, int) else min(filter(None, size.values())),
        "mean": config.get("image_mean", IMAGENET["mean"]),
        "std": config.get("image_std", IMAGENET["std"]),
    }

    def forward(images: Tensor) -> Tensor:
        output = model(pixel_values=images, output_hidden_states=True)
        last = output.last_hidden_state
        pooled = last[:, 0] if last.ndim == 3 else last.mean((2, 3))
        return across_depth(pooled, [*output.hidden_states[1:-1], last])

    return Loaded(model, preprocessing, forward)


def across_depth(pooled: Tensor, layers: Sequence[Tensor]) -> Tensor:
    parts = [pooled.flatten(1).float()]
    for depth in _DEPTHS:
        layer = layers[max(0, round(depth * len(layers)) - 1)].float()
        tokens = layer if layer.ndim == 3 else layer.flatten(2).transpose(1, 2)
        parts.append(layer_norm(tokens, tokens.shape[-1:]).mean(1))
    return torch.cat(parts, 1)


def _text(name: str) -> Loaded:
    model, tokenizer = _model(name), _cached_first(_tokenizer, name)
    longest = min(tokenizer.model_max_length, 512)

    def forward(text: str) -> Tensor:
        tokens = tokenizer(text, truncation=True, max_length=longest, return_tensors="pt")
        return model(**tokens.to(device())).last_hidden_state.mean(1)

    return Loaded(model, {"tokens": longest, "vocabulary": tokenizer.get_vocab()}, forward)


def _tokenizer(name: str, **options: Any) -> Any:
    """Without its files, transformers quietly makes one to which every word is unknown."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
        raise OSError("its tokenizer's files are missing.")
    return tokenizer


def _audio(name: str) -> Loaded:
    from transformers import AutoFeatureExtractor

    model, extractor = _model(name), _cached_first(AutoFeatureExtractor.from_pretrained, name)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    rate = extractor.sampling_rate

    def forward(sound: Array) -> Tensor:
        sound = np.pad(sound, (0, max(0, rate // 10 - len(sound))))
        with torch.autocast("cpu", enabled=False):  # it passes its spectrogram through NumPy
            features = extractor(sound, sampling_rate=rate, return_tensors="pt")
        frames = model(**features.to(device())).last_hidden_state
        heard = len(sound) / getattr(extractor, "n_samples", len(sound))  # Whisper pads to 30 s
        return frames[:, : max(1, round(heard * frames.shape[1]))].mean(1)

    return Loaded(model, {"rate": rate}, forward)


def _model(name: str) -> Any:
    from transformers import AutoModel, logging

    logging.disable_progress_bar()
    safely = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
    return _cached_first(AutoModel.from_pretrained, name, dtype=torch.float32, **safely)


def _cached_first(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Touch the network only for a model that is not on disk yet."""
    try:
        return load(name, local_files_only=True, **options)
    except OSError:
        return load(name, **options)
