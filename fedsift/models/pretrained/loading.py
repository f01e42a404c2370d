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
    """A model, and how to prepare its input."""

    module: nn.Module
    preprocessing: dict[str, Any]
    forward: Callable[[Any], Tensor]
    """From normalised images, equally long pieces of `split`, or one waveform, to (n, width)."""
    files: tuple[Path, ...] = ()
    """Its weights as their maker saved them."""
    split: Callable[[list[str]], list[Any]] = list
    """From texts to their tokens."""


def identity(loaded: Loaded) -> str:
    """Digest the preprocessing, and the weights' values without their names or their order.

    transformers renames, reorders and fuses weights from one version to the next, and draws those
    that a checkpoint lacks in its own way. So for its models the digest is of the files' tensors.
    """
    tensors = _saved_tensors(loaded.files) if loaded.files else loaded.module.state_dict().values()
    weights = (tensor for tensor in tensors if tensor.is_floating_point())
    weight_digests = sorted(hashlib.sha256(as_float32(weight)).digest() for weight in weights)
    digest = hashlib.sha256(json.dumps(loaded.preprocessing, sort_keys=True).encode())
    digest.update(b"".join([b"by value", *weight_digests]))
    return digest.hexdigest()[:16]


def as_float32(tensor: Tensor) -> Any:
    return tensor.detach().float().cpu().contiguous().numpy()


def _saved_tensors(files: tuple[Path, ...]) -> Iterator[Tensor]:
    for path in files:
        with safe_open(path, "pt") as file:
            yield from map(file.get_tensor, file.keys())


def from_factory(reference: str) -> nn.Module:
    """Call the user's `module:function`, which must make a torch module."""
    module = resolve(reference)()
    if not isinstance(module, nn.Module):
        raise UserError(f"'{reference}' must return a torch.nn.Module.")
    return module


def expanded(name: str) -> str:
    """A folder's whole path; or a hub's name as it is, whose slash `Path` would turn on Windows."""
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _pinned(name: str) -> tuple[str, str | None]:
    """The repository and the revision in OWNER/NAME@REVISION."""
    repository, at, revision = name.partition("@")
    return (repository, revision) if at and not Path(name).is_dir() else (name, None)


def from_transformers(name: str) -> tuple[Any, tuple[Path, ...]]:
    """Load a Hugging Face model from safetensors, and list the files of its weights."""
    from transformers import AutoModel, logging

    logging.disable_progress_bar()
    files = _weights_of(name)
    if not files:  # transformers would ask the hub to convert them
        raise OSError("it has no weights as safetensors.")
    safely = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
    return cached_first(AutoModel.from_pretrained, name, dtype=torch.float32, **safely), files


def _weights_of(name: str) -> tuple[Path, ...]:
    if file := file_of(name, "model.safetensors"):
        return (file,)
    weight_map = config_of(name, "model.safetensors.index.json").get("weight_map", {})
    return tuple(filter(None, (file_of(name, shard) for shard in set(weight_map.values()))))


def encoder_of(model: Any) -> Any:
    return model.get_encoder() if model.config.is_encoder_decoder else model


def file_of(name: str, file: str) -> Path | None:
    """Find or download one of a model's files. None if it has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if Path(name).is_dir():
        path = Path(name, file)
        return path if path.is_file() else None
    repository, revision = _pinned(name)
    cached = try_to_load_from_cache(repository, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None:  # the hub's cache remembers that the file does not exist
        return None
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except LocalEntryNotFoundError:
        raise OSError("it is not on this machine, and huggingface.co cannot be reached.") from None
    except EntryNotFoundError:
        return None


def config_of(name: str, file: str) -> Any:
    """Read one of a model's JSON files. Empty if it has no such file."""
    path = file_of(name, file)
    return json.loads(path.read_text(encoding="utf-8")) if path else {}


def cached_first(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Call `load` offline, and use the network only if the model is not on disk yet."""
    name, revision = _pinned(name)
    options |= {"revision": revision} if revision else {}
    try:
        return load(name, local_files_only=True, **options)
    except OSError:
        return load(name, **options)
