"""Models for text. A sentence model's files say how it pools. Any other takes the mean."""

from collections.abc import Callable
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


def load(name: str, legacy: bool) -> Loaded:
    if is_reference(name):
        module = from_factory(name)
        return Loaded(module, {} if legacy else {"factory": name}, module)
    name = str(Path(name).expanduser())
    (model, files), tokenizer = from_transformers(name), cached_first(_tokenizer, name)
    steps = [] if legacy else config_of(name, "modules.json")
    own = config_of(name, "sentence_bert_config.json") if steps else {}
    positions = 512 if legacy else getattr(model.config, "max_position_embeddings", 512)
    longest = own.get("max_seq_length") or min(
        tokenizer.model_max_length, positions, 2**13 if steps else 512
    )
    modes, after, weights = _sentence_steps(name, steps)
    lower = bool(own.get("do_lower_case"))
    preprocessing = {"tokens": longest, "vocabulary": tokenizer.get_vocab()}
    if not legacy:
        preprocessing |= {
            "pooling": modes,
            "after": [type(m).__name__ for m in after],
            "lower": lower,
        }
    model = model.get_encoder() if model.config.is_encoder_decoder else model

    def split(texts: list[str]) -> list[Any]:
        texts = [text.lower() for text in texts] if lower else texts
        return list(tokenizer(texts, truncation=True, max_length=longest)["input_ids"])

    def forward(batch: list[list[int]]) -> Tensor:
        ids = torch.tensor(batch, device=device())
        tokens = model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state.float()
        return after(torch.cat([_POOLINGS[mode](tokens) for mode in modes], 1))

    return Loaded(nn.ModuleList([model, after]), preprocessing, forward, (*files, *weights), split)


class _Normalised(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors.float())


def _sentence_steps(name: str, steps: Any) -> tuple[list[str], nn.Sequential, list[Path]]:
    """From `modules.json`: the poolings, what follows them, and the files of its weights."""
    modes, after, files = ["mean"], nn.Sequential(), []
    for step in steps:
        kind, folder = step["type"].rpartition(".")[2], step["path"]
        config = config_of(name, f"{folder}/config.json") if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            modes = _modes(config)
        elif kind == "Normalize":
            after.append(_Normalised())
        elif kind == "Dense" and (file := file_of(name, f"{folder}/model.safetensors")):
            linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
            linear.load_state_dict(
                {k.removeprefix("linear."): v for k, v in load_file(file).items()}
            )
            after.extend([linear, getattr(nn, config["activation_function"].rpartition(".")[2])()])
            files.append(file)
        elif kind != "Transformer":
            raise ValueError(f"its step '{kind}' is not known, or has no safetensors weights.")
    return modes, after, files


def _modes(config: dict[str, Any]) -> list[str]:
    """Older files have a flag for each, and newer ones a name or a list."""
    named = config.get("pooling_mode") or [k for k, on in config.items() if on and "mode_" in k]
    names = [named] if isinstance(named, str) else named
    modes = {
        n.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for n in names
    }
    if not modes or modes - set(_POOLINGS):
        raise ValueError("its way of pooling is not known.")
    return [mode for mode in _POOLINGS if mode in modes]


def _tokenizer(name: str, **options: Any) -> Any:
    """Without its files, transformers quietly makes one to which every word is unknown."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
        raise OSError("its tokenizer's files are missing.")
    return tokenizer
