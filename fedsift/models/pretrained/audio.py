"""Models for sound. An embedding is the mean of the last layer over time."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu

from fedsift.common.records import Array
from fedsift.common.references import is_reference
from fedsift.models.precision import device
from fedsift.models.pretrained.loading import (
    Loaded,
    cached_first,
    encoder_of,
    expanded,
    from_factory,
    from_transformers,
)

_SILENCE_SECONDS = 0.5
"""What Whisper hears after a sound, in place of the half minute to which it would pad."""


def load(name: str) -> Loaded:
    if is_reference(name):
        module = from_factory(name)
        preprocessing = {"rate": getattr(module, "sampling_rate", 16_000)}
        return Loaded(module, preprocessing, lambda sound: module(Tensor(sound)[None].to(device())))
    name = expanded(name)
    model, files = from_transformers(name)
    encoder = encoder_of(model)
    extractor = load_extractor(name)
    embed = _embed_with_whisper if model.config.model_type == "whisper" else embed_sound
    forward = partial(embed, encoder, extractor)
    return Loaded(encoder, {"rate": extractor.sampling_rate}, forward, files)


def load_extractor(name: str) -> Any:
    from transformers import AutoFeatureExtractor

    return cached_first(AutoFeatureExtractor.from_pretrained, name, trust_remote_code=False)


def embed_sound(encoder: Any, extractor: Any, sound: Array) -> Tensor:
    """Embed one waveform, padded in its feature extractor's usual way."""
    sound = _long_enough(sound, extractor.sampling_rate)
    padded_length = getattr(extractor, "n_samples", len(sound))
    frames = encoder(**_features(extractor, sound))[0]
    return _mean_of_first(frames, share=len(sound) / padded_length)


def _embed_with_whisper(encoder: Any, extractor: Any, sound: Array) -> Tensor:
    """Embed one waveform by calling Whisper's layers, since its `forward` insists on 30 seconds."""
    sound = _long_enough(sound, extractor.sampling_rate)
    silence = int(_SILENCE_SECONDS * extractor.sampling_rate)
    padded_length = min(getattr(extractor, "n_samples", len(sound)), len(sound) + silence)
    spectrogram = _features(extractor, sound, max_length=padded_length).input_features
    frames = gelu(encoder.conv2(gelu(encoder.conv1(spectrogram)))).transpose(1, 2)
    frames = frames + encoder.embed_positions.weight[: frames.shape[1]]
    for layer in encoder.layers:
        output = layer(frames, None)
        frames = output[0] if isinstance(output, tuple) else output
    return _mean_of_first(encoder.layer_norm(frames), share=len(sound) / padded_length)


def _long_enough(sound: Array, rate: int) -> Array:
    """Pad a sound to at least a tenth of a second."""
    return np.pad(sound, (0, max(0, rate // 10 - len(sound))))


def _features(extractor: Any, sound: Array, **options: Any) -> Any:
    rate = extractor.sampling_rate
    with torch.autocast("cpu", enabled=False):  # it passes its spectrogram through NumPy
        features = extractor(sound, sampling_rate=rate, return_tensors="pt", **options)
    return features.to(device())


def _mean_of_first(frames: Tensor, share: float) -> Tensor:
    """Average the share of (1, time, width) that is sound. The rest is padding."""
    count = max(1, round(share * frames.shape[1]))
    return frames[:, :count].mean(1)
