"""How stored models of format 1 embed. Their weights fit only these embeddings and identities."""

import hashlib
import json
from functools import partial

from torch import nn

from fedsift.common.references import is_reference
from fedsift.models.pretrained import audio, text, vision
from fedsift.models.pretrained.loading import (
    Loaded,
    as_float32,
    encoder_of,
    expanded,
    from_factory,
    from_transformers,
)
from fedsift.values import Kind


def load(kind: Kind, name: str) -> Loaded:
    loaders = {"image": _load_image, "text": _load_text, "audio": _load_audio}
    return loaders[kind](name)


def identity(loaded: Loaded) -> str:
    """Digest the preprocessing, and the weights in the order in which the library holds them."""
    digest = hashlib.sha256(json.dumps(loaded.preprocessing, sort_keys=True).encode())
    for tensor in loaded.module.state_dict().values():
        digest.update(as_float32(tensor))
    return digest.hexdigest()[:16]


def _load_image(name: str) -> Loaded:
    """Load a model without its pooler, its processor's flags, or a factory's `pretrained_cfg`."""
    if is_reference(name):
        module = from_factory(name)
        return Loaded(module, vision.factory_preprocessing(module, config={}), module)
    source = vision.locate(name)
    if source.is_timm:
        return vision.load(name)
    model, _ = vision.load_backbone(source.name)
    forward = vision.backbone_forward(model, bgr=False, use_pooler=False)
    return Loaded(model, vision.stated_preprocessing(source.name), forward)


def _load_text(name: str) -> Loaded:
    """Load a model that takes the mean of up to 512 tokens, even if it is a sentence model."""
    if is_reference(name):
        return text.load(name)
    name = expanded(name)
    model, _ = from_transformers(name)
    encoder = encoder_of(model)
    tokenizer = text.load_tokenizer(name)
    max_tokens = min(tokenizer.model_max_length, 512)
    return Loaded(
        module=encoder,
        preprocessing={"tokens": max_tokens, "vocabulary": tokenizer.get_vocab()},
        forward=partial(text.embed_tokens, encoder, ["mean"], nn.Identity()),
        split=partial(text.tokenise, tokenizer, max_tokens, lowercase=False),
    )


def _load_audio(name: str) -> Loaded:
    """Load a model that pads as its feature extractor does: Whisper's, to 30 seconds."""
    if is_reference(name):
        return audio.load(name)
    name = expanded(name)
    model, _ = from_transformers(name)
    encoder = encoder_of(model)
    extractor = audio.load_extractor(name)
    forward = partial(audio.embed_sound, encoder, extractor)
    return Loaded(encoder, {"rate": extractor.sampling_rate}, forward)
