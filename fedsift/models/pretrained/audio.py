"""Models for sound. An embedding is the mean of the last layer over time."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu

from fedsift.common.records import Array
from fedsift.common.references import is_reference
from fedsift.models.precision import device
from fedsift.models.pretrained.loading import Loaded, cached_first, from_factory, from_transformers

_SILENCE = 0.5
"""Seconds of it that Whisper hears after a sound, in place of the half minute that it would pad."""


def load(name: str, legacy: bool) -> Loaded:
    if is_reference(name):
        module = from_factory(name)
        own = {"rate": getattr(module, "sampling_rate", 16_000)} | (
            {} if legacy else {"factory": name}
        )
        return Loaded(module, own, lambda sound: module(Tensor(sound)[None].to(device())))
    from transformers import AutoFeatureExtractor

    name = str(Path(name).expanduser())
    model, files = from_transformers(name)
    extractor = cached_first(AutoFeatureExtractor.from_pretrained, name, trust_remote_code=False)
    short = model.config.model_type == "whisper" and not legacy
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    rate = extractor.sampling_rate

    def forward(sound: Array) -> Tensor:
        sound = np.pad(sound, (0, max(0, rate // 10 - len(sound))))
        padded = getattr(extractor, "n_samples", len(sound))
        padded = min(padded, len(sound) + int(_SILENCE * rate)) if short else padded
        with torch.autocast("cpu", enabled=False):  # it passes its spectrogram through NumPy
            options = {"max_length": padded} if short else {}
            features = extractor(sound, sampling_rate=rate, return_tensors="pt", **options)
        features = features.to(device())
        frames = _whisper(model, features.input_features) if short else model(**features)[0]
        return frames[:, : max(1, round(len(sound) / padded * frames.shape[1]))].mean(1)

    return Loaded(model, {"rate": rate}, forward, files)


def _whisper(encoder: Any, spectrogram: Tensor) -> Tensor:
    """The encoder's own layers, which take any length, without its check for 30 seconds."""
    frames = gelu(encoder.conv2(gelu(encoder.conv1(spectrogram)))).transpose(1, 2)
    frames = frames + encoder.embed_positions.weight[: frames.shape[1]]
    for layer in encoder.layers:
        frames = layer(frames, None)
        frames = frames[0] if isinstance(frames, tuple) else frames
    return encoder.layer_norm(frames)
