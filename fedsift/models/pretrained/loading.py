"""Fetching a model's files, and the digest by which sites know that they hold the same one."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fedsift.common.references import resolve
from fedsift.errors import UserError


class Loaded(NamedTuple):
    module: nn.Module
    preprocessing: dict[str, Any]
    forward: Callable[[Any], Tensor]
    """From normalised images, equally long pieces of `split`, or one waveform, to (n, width)."""
    files: tuple[Path, ...] = ()
    """Its weights as their maker saved them."""
    split: Callable[[list[str]], list[Any]] = list
    """From texts to their tokens."""


def identity(loaded: Loaded, legacy: bool) -> str:
    """Of the preprocessing, and of the weights' values without their names or their order.

    transformers renames, reorders and fuses weights from one version to the next, and draws those
    that a checkpoint lacks in its own way. So for its models the digest is of the files' tensors.
    """
    digest = hashlib.sha256(json.dumps(loaded.preprocessing, sort_keys=True).encode())
    if legacy:
        for tensor in loaded.module.state_dict().values():
            digest.update(_values(tensor))
    else:
        tensors = _saved(loaded.files) if loaded.files else loaded.module.state_dict().values()
        each = [hashlib.sha256(_values(t)).digest() for t in tensors if t.is_floating_point()]
        digest.update(b"".join([b"by value", *sorted(each)]))
    return digest.hexdigest()[:16]


def _values(tensor: Tensor) -> Any:
    return tensor.detach().float().cpu().contiguous().numpy()


def _saved(files: tuple[Path, ...]) -> Iterator[Tensor]:
    for path in files:
        with safe_open(path, "pt") as file:
            yield from map(file.get_tensor, file.keys())


def from_factory(reference: str) -> nn.Module:
    module = resolve(reference)()
    if not isinstance(module, nn.Module):
        raise UserError(f"'{reference}' must return a torch.nn.Module.")
    return module


def from_transformers(name: str) -> tuple[Any, tuple[Path, ...]]:
    """The model, and the files that it came from."""
    from transformers import AutoModel, logging

    logging.disable_progress_bar()
    safely = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
    model = cached_first(AutoModel.from_pretrained, name, dtype=torch.float32, **safely)
    if single := file_of(name, "model.safetensors"):
        return model, (single,)
    shards = set(config_of(name, "model.safetensors.index.json").get("weight_map", {}).values())
    return model, tuple(filter(None, (file_of(name, shard) for shard in shards)))


def file_of(name: str, file: str) -> Path | None:
    """None if the model has no such file. The hub's cache remembers that too."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    if (cached := try_to_load_from_cache(name, file)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:
        return None


def config_of(name: str, file: str) -> Any:
    path = file_of(name, file)
    return json.loads(path.read_text(encoding="utf-8")) if path else {}


def cached_first(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Touch the network only for a model that is not on disk yet."""
    try:
        return load(name, local_files_only=True, **options)
    except OSError:
        return load(name, **options)
