"""Models for text. A sentence model's files say how it pools. Any other takes the mean."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fedsift.common.references import is_reference
from fedsift.models.precision import device
from fedsift.models.pretrained.loading import (
    Loaded,
    cached_first,
    config_of,
    encoder_of,
    expanded,
    file_of,
    from_factory,
    from_transformers,
)


def _weighted_mean(tokens: Tensor) -> Tensor:
    weights = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
    return (tokens * weights[:, None]).sum(1) / weights.sum()


_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.amax(1),
    "mean": lambda tokens: tokens.mean(1),
    "mean_sqrt_len": lambda tokens: tokens.sum(1) / tokens.shape[1] ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens: tokens[:, -1],
}


def load(name: str) -> Loaded:
    if is_reference(name):
        module = from_factory(name)
        return Loaded(module, {}, module)
    name = expanded(name)
    model, files = from_transformers(name)
    encoder = encoder_of(model)
    tokenizer = load_tokenizer(name)
    steps = config_of(name, "modules.json")  # only a sentence model has any
    config = config_of(name, "sentence_bert_config.json") if steps else {}
    max_tokens = config.get("max_seq_length")
    if not max_tokens:
        positions = getattr(model.config, "max_position_embeddings", 512)
        max_tokens = min(tokenizer.model_max_length, positions, 2**13 if steps else 512)
    lowercase = bool(config.get("do_lower_case"))
    poolings, head, head_files = _sentence_steps(name, steps)
    return Loaded(
        module=nn.ModuleList([encoder, head]),
        preprocessing={
            "tokens": max_tokens,
            "vocabulary": tokenizer.get_vocab(),
            "pooling": poolings,
            "after": [type(layer).__name__ for layer in head],
            "lower": lowercase,
        },
        forward=partial(embed_tokens, encoder, poolings, head),
        files=(*files, *head_files),
        split=partial(tokenise, tokenizer, max_tokens, lowercase=lowercase),
    )


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer. Without its files, transformers quietly makes one that knows no word."""
    from transformers import AutoTokenizer

    def load_checked(name: str, **options: Any) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
            raise OSError("its tokenizer's files are missing.")
        return tokenizer

    return cached_first(load_checked, name)


def tokenise(tokenizer: Any, max_tokens: int, texts: list[str], lowercase: bool) -> list[Any]:
    if lowercase:
        texts = [text.lower() for text in texts]
    return list(tokenizer(texts, truncation=True, max_length=max_tokens)["input_ids"])


def embed_tokens(
    encoder: Any, poolings: list[str], head: nn.Module, batch: list[list[int]]
) -> Tensor:
    """Embed equally long lists of token ids: encode, pool in each way, and apply the head."""
    ids = torch.tensor(batch, device=device())
    tokens = encoder(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state.float()
    return head(torch.cat([_POOLINGS[pooling](tokens) for pooling in poolings], 1))


class _Normalised(nn.Module):
    """Scales vectors to length 1. This class's name is part of an embedder's identity."""

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors.float())


def _sentence_steps(name: str, steps: Any) -> tuple[list[str], nn.Sequential, list[Path]]:
    """Read `modules.json`: the poolings, the layers after them, and those layers' weight files."""
    poolings = ["mean"]
    head = nn.Sequential()
    files = []
    for step in steps:
        kind = step["type"].rpartition(".")[2]
        folder = step["path"]
        config = config_of(name, f"{folder}/config.json") if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            poolings = _poolings(config)
        elif kind == "Normalize":
            head.append(_Normalised())
        elif kind == "Dense" and (file := file_of(name, f"{folder}/model.safetensors")):
            head.extend(_dense_layers(config, file))
            files.append(file)
        elif kind != "Transformer":
            raise ValueError(f"its step '{kind}' is not known, or has no safetensors weights.")
    return poolings, head, files


def _dense_layers(config: dict[str, Any], file: Path) -> list[nn.Module]:
    linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
    weights = {key.removeprefix("linear."): tensor for key, tensor in load_file(file).items()}
    linear.load_state_dict(weights)
    activation = getattr(nn, config["activation_function"].rpartition(".")[2])
    return [linear, activation()]


def _poolings(config: dict[str, Any]) -> list[str]:
    """The poolings that a config asks for: by one name, by a list, or by a flag for each."""
    names = config.get("pooling_mode")
    if not names:
        names = [key for key, enabled in config.items() if enabled and "mode_" in key]
    elif isinstance(names, str):
        names = [names]
    wanted = {
        name.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for name in names
    }
    if not wanted or wanted - set(_POOLINGS):
        raise ValueError("its way of pooling is not known.")
    return [pooling for pooling in _POOLINGS if pooling in wanted]
