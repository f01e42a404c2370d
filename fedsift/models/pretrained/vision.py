"""Models for images.

An image's embedding is the model's pooled output followed by the mean over positions at half,
three quarters and all of its depth. The middle layers hold the texture that matters in medical
images and that the last layer has learned to ignore.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from fedsift.common.references import is_reference
from fedsift.errors import UserError, nearest
from fedsift.models.pretrained.loading import (
    Loaded,
    cached_first,
    config_of,
    from_factory,
    from_transformers,
)

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_DEPTHS = (0.5, 0.75, 1.0)


class Source(NamedTuple):
    """Which library loads a model, under which name, and with which arguments."""

    is_timm: bool
    name: str
    query: str = ""


def load(name: str) -> Loaded:
    if is_reference(name):
        module = from_factory(name)
        config = getattr(module, "pretrained_cfg", None) or {}
        if not isinstance(config, Mapping):
            config = vars(config)
        preprocessing = factory_preprocessing(module, config)
        return Loaded(module, preprocessing, module)
    source = locate(name)
    if source.is_timm:
        return _from_timm(source.name, source.query)
    model, files = load_backbone(source.name)
    preprocessing = stated_preprocessing(source.name) | _measured_preprocessing(source.name)
    # Most checkpoints leave ViT's dense pooler untrained. Look before its layers become 8-bit ones.
    forward = backbone_forward(model, preprocessing["bgr"], use_pooler=not _has_dense_pooler(model))
    return Loaded(model, preprocessing, forward, files)


def locate(name: str) -> Source:
    """Tell a timm model from a transformers one, by its name or by its folder's config."""
    name, _, query = name.partition("?")
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if folder.is_dir():
        if "architecture" in config_of(str(folder), "config.json"):
            return Source(True, f"local-dir:{folder}", query)
        name = str(folder)
    elif name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return Source(True, name, query)
    elif "/" not in name or name.startswith("timm/"):
        if "@" in name:
            return Source(True, f"hf-hub:timm/{name.removeprefix('timm/')}", query)
        return Source(True, timm_name(name), query)
    if query:
        raise UserError(f"Only a timm model takes arguments. Write hf-hub:{name}?{query}.")
    return Source(False, name)


def timm_name(name: str) -> str:
    """The name by which timm knows a model. An unknown one is refused."""
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        hint = nearest(name, timm.list_models())
        raise UserError(f"timm has no model '{name}'. Did you mean '{hint}'?")
    return name


def across_depth(pooled: Tensor, layers: Sequence[Tensor]) -> Tensor:
    """Join the pooled output and the mean over positions of the layer at each of `_DEPTHS`."""
    parts = [pooled.flatten(1).float()]
    for depth in _DEPTHS:
        layer = layers[max(0, round(depth * len(layers)) - 1)].float()
        tokens = layer if layer.ndim == 3 else layer.flatten(2).transpose(1, 2)
        parts.append(layer_norm(tokens, tokens.shape[-1:]).mean(1))
    return torch.cat(parts, 1)


def factory_preprocessing(module: nn.Module, config: Mapping[str, Any]) -> dict[str, Any]:
    """Take side, mean and std from a module's attributes, else from `config`, else ImageNet's."""
    side = _input_side(module, config) if config.get("input_size") else 224
    preprocessing = {"side": getattr(module, "image_size", side)}
    for key, default in IMAGENET.items():
        value = getattr(module, key, config.get(key, default))
        preprocessing[key] = np.ravel(value).tolist()
    return preprocessing


def _input_side(model: Any, config: Mapping[str, Any]) -> int:
    """The side of a model's input. A transformer's own size wins over its config's."""
    built = getattr(getattr(model, "patch_embed", None), "img_size", None)
    return int(np.ravel(built or config["input_size"])[-1])


def _from_timm(name: str, query: str) -> Loaded:
    import timm

    given = dict(pair.partition("=")[::2] for pair in query.split("&") if pair)
    arguments = {"num_classes": 0} | {key: _argument(key, text) for key, text in given.items()}
    try:
        model: Any = timm.create_model(name, pretrained=True, **arguments)
    except (TypeError, AssertionError) as error:
        raise ValueError(f"its arguments do not fit ({error}).") from None
    config = model.pretrained_cfg
    side = _input_side(model, config) if given else config["input_size"][-1]
    preprocessing = {"side": side, "mean": config["mean"], "std": config["std"], **given}

    def forward(images: Tensor) -> Tensor:
        if not hasattr(model, "forward_intermediates"):
            return model(images)
        last, layers = model.forward_intermediates(images)
        return across_depth(model.forward_head(last, pre_logits=True), layers)

    return Loaded(model, preprocessing, forward)


def _argument(key: str, text: str) -> Any:
    """Parse an argument for timm: a number, true or false, or a layer in timm.layers or torch.nn.

    Only three keys may have words as values. For others, a word could name a file or an address.
    """
    import timm

    if key == "global_pool":
        return text
    if key in ("act_layer", "mlp_layer"):
        class_name = text.rpartition(".")[2]
        layer = getattr(timm.layers, class_name, getattr(nn, class_name, None))
        if isinstance(layer, type) and issubclass(layer, nn.Module):
            return layer
    elif not any(word in key for word in ("pretrained", "checkpoint", "cache")):
        with suppress(ValueError):
            value = json.loads(text.lower())
            if isinstance(value, int | float):
                return value
    raise UserError(
        f"The embedder's argument {key}={text} is not allowed. Give numbers, true or false; or for"
        " act_layer and mlp_layer, the name of a layer. Anything else needs a module:factory."
    )


def load_backbone(name: str) -> tuple[Any, tuple[Path, ...]]:
    """Load a transformers model, or the vision half of one that also reads text."""
    model, files = from_transformers(name)
    return getattr(model, "vision_model", model), files


def backbone_forward(model: Any, bgr: bool, use_pooler: bool) -> Callable[[Tensor], Tensor]:
    """Make the function from normalised images to embeddings, for a transformers model."""
    masked = hasattr(model.config, "mask_ratio")  # ViT-MAE hides and shuffles patches
    if masked:
        model.config.mask_ratio = 0.0
    # Versions without this module patch each layer during a call, so threads must take turns.
    lock = nullcontext() if find_spec("transformers.utils.output_capturing") else Lock()

    def forward(images: Tensor) -> Tensor:
        options = {}
        if masked:
            patches = (images.shape[-1] // model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=images.device).expand(len(images), -1)
        if bgr:
            images = images.flip(1)
        with lock:
            output = model(pixel_values=images, output_hidden_states=True, **options)
        last = output.last_hidden_state
        pooled = _pooled(model, output) if use_pooler else None
        if pooled is None:
            pooled = last[:, 0] if last.ndim == 3 else last.mean((2, 3))
        return across_depth(pooled, [*output.hidden_states[1:-1], last])

    return forward


def stated_preprocessing(name: str) -> dict[str, Any]:
    """Read side, mean and std from the config of a model's image processor."""
    from transformers import ImageProcessingMixin

    config = cached_first(ImageProcessingMixin.get_image_processor_dict, name)[0]
    size = config.get("crop_size") or config.get("size") or 224
    return {
        "side": size if isinstance(size, int) else min(filter(None, size.values())),
        "mean": config.get("image_mean", IMAGENET["mean"]),
        "std": config.get("image_std", IMAGENET["std"]),
    }


def _measured_preprocessing(name: str) -> dict[str, Any]:
    """Measure mean, std and channel order, by giving the model's own processor plain colours."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = cached_first(AutoImageProcessor.from_pretrained, name, trust_remote_code=False)
    plain = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = np.array(processor(images=plain, return_tensors="pt")["pixel_values"].tolist())
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    bgr = bool(red[2] > (black[2] + white[2]) / 2)
    order = slice(None, None, -1 if bgr else 1)
    mean = (-black / (white - black))[order]
    std = 1 / (white - black)[order]
    # Rounded, so that the last bits of another version's arithmetic do not change the identity.
    return {
        "mean": [round(value, 4) + 0.0 for value in mean.tolist()],
        "std": [float(f"{value:.4g}") for value in std],
        "bgr": bgr,
    }


def _has_dense_pooler(model: Any) -> bool:
    pooler = getattr(model, "pooler", None)
    if not isinstance(pooler, nn.Module):
        return False
    return any(type(layer) is nn.Linear for layer in pooler.modules())


def _pooled(model: Any, output: Any) -> Tensor | None:
    """The model's pooled output; or the mean token, if it has neither that nor a class token."""
    pooled = getattr(output, "pooler_output", None)
    if pooled is not None or output.last_hidden_state.ndim != 3:
        return pooled
    names = (name for name, _ in model.named_parameters())
    if any("cls_token" in name or "class_embedding" in name for name in names):
        return None
    return output.last_hidden_state.mean(1)
