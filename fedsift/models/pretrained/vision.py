"""Models for images.

An image's embedding is the model's pooled output followed by the mean over positions at half,
three quarters and all of its depth. The middle layers hold the texture that matters in medical
images and that the last layer has learned to ignore.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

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
_WORDED = ("act_layer", "mlp_layer", "global_pool")
"""The only arguments that may be words. Others could name a file or an address."""


def load(name: str, legacy: bool) -> Loaded:
    if is_reference(name):
        return _from_factory(name, legacy)
    name, _, query = name.partition("?")
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if folder.is_dir():
        if "architecture" in config_of(str(folder), "config.json"):
            return _from_timm(f"local-dir:{folder}", query)
        name = str(folder)
    elif name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return _from_timm(name, query)
    elif "/" not in name or name.startswith("timm/"):
        return _from_timm(timm_name(name), query)
    if query:
        raise UserError(f"Only a timm model takes arguments. Write hf-hub:{name}?{query}.")
    return _from_transformers(name, legacy)


def timm_name(name: str) -> str:
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        hint = nearest(name, timm.list_models())
        raise UserError(f"timm has no model '{name}'. Did you mean '{hint}'?")
    return name


def across_depth(pooled: Tensor, layers: Sequence[Tensor]) -> Tensor:
    parts = [pooled.flatten(1).float()]
    for depth in _DEPTHS:
        layer = layers[max(0, round(depth * len(layers)) - 1)].float()
        tokens = layer if layer.ndim == 3 else layer.flatten(2).transpose(1, 2)
        parts.append(layer_norm(tokens, tokens.shape[-1:]).mean(1))
    return torch.cat(parts, 1)


def _from_factory(reference: str, legacy: bool) -> Loaded:
    module = from_factory(reference)
    own = {} if legacy else getattr(module, "pretrained_cfg", None) or {}
    own = own if isinstance(own, Mapping) else vars(own)
    scaling = {k: np.ravel(getattr(module, k, own.get(k, v))).tolist() for k, v in IMAGENET.items()}
    side = getattr(module, "image_size", _side(module, own) if own.get("input_size") else 224)
    made_by = {} if legacy else {"factory": reference}
    return Loaded(module, {"side": side, **scaling, **made_by}, module)


def _side(model: Any, config: Mapping[str, Any]) -> int:
    """A transformer that was built for another size knows it, though its config may not."""
    built = getattr(getattr(model, "patch_embed", None), "img_size", None)
    return int(np.ravel(built or config["input_size"])[-1])


def _from_timm(name: str, query: str) -> Loaded:
    import timm

    given = dict(pair.partition("=")[::2] for pair in query.split("&") if pair)
    arguments = {"num_classes": 0} | {key: _argument(key, value) for key, value in given.items()}
    try:
        model: Any = timm.create_model(name, pretrained=True, **arguments)
    except (TypeError, AssertionError) as error:
        raise ValueError(f"its arguments do not fit ({error}).") from None
    config = model.pretrained_cfg
    side = _side(model, config) if given else config["input_size"][-1]
    preprocessing = {"side": side, "mean": config["mean"], "std": config["std"], **given}

    def forward(images: Tensor) -> Tensor:
        if not hasattr(model, "forward_intermediates"):
            return model(images)
        last, layers = model.forward_intermediates(images)
        return across_depth(model.forward_head(last, pre_logits=True), layers)

    return Loaded(model, preprocessing, forward)


def _argument(key: str, text: str) -> Any:
    """A number, true or false; or the name of a layer in timm.layers or torch.nn."""
    import timm

    if key in _WORDED:
        last = text.rpartition(".")[2]
        value = (
            text if key == "global_pool" else getattr(timm.layers, last, getattr(nn, last, None))
        )
        if key == "global_pool" or (isinstance(value, type) and issubclass(value, nn.Module)):
            return value
    elif not any(word in key for word in ("pretrained", "checkpoint", "cache")):
        try:
            if isinstance(value := json.loads(text.lower()), int | float):
                return value
        except ValueError:
            pass
    raise UserError(
        f"The embedder's argument {key}={text} is not allowed. Give numbers, true or false; or for"
        " act_layer and mlp_layer, the name of a layer. Anything else needs a module:factory."
    )


def _from_transformers(name: str, legacy: bool) -> Loaded:
    from transformers import ImageProcessingMixin

    model, files = from_transformers(name)
    model = getattr(model, "vision_model", model)
    config = cached_first(ImageProcessingMixin.get_image_processor_dict, name)[0]
    size = config.get("crop_size") or config.get("size") or 224
    preprocessing = {
        "side": size if isinstance(size, int) else min(filter(None, size.values())),
        "mean": config.get("image_mean", IMAGENET["mean"]),
        "std": config.get("image_std", IMAGENET["std"]),
    }
    if not legacy:
        preprocessing |= _measured(name)
    if masked := hasattr(model.config, "mask_ratio"):  # ViT-MAE hides and shuffles patches
        model.config.mask_ratio = 0.0
    # Most checkpoints leave ViT's dense pooler untrained. Look before its layers become 8-bit ones.
    pooler = getattr(model, "pooler", None)
    dense = isinstance(pooler, nn.Module) and any(type(m) is nn.Linear for m in pooler.modules())
    # Before it had this module, transformers patched each layer for a call, and threads mixed.
    alone = nullcontext() if find_spec("transformers.utils.output_capturing") else Lock()

    def forward(images: Tensor) -> Tensor:
        options = {}
        if masked:
            patches = (images.shape[-1] // model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=images.device).expand(len(images), -1)
        images = images.flip(1) if preprocessing.get("bgr") else images
        with alone:
            output = model(pixel_values=images, output_hidden_states=True, **options)
        last = output.last_hidden_state
        pooled = None if legacy or dense else _pooled(model, output)
        if pooled is None:
            pooled = last[:, 0] if last.ndim == 3 else last.mean((2, 3))
        return across_depth(pooled, [*output.hidden_states[1:-1], last])

    return Loaded(model, preprocessing, forward, files)


def _measured(name: str) -> dict[str, Any]:
    """What the maker's processor does to plain colours, by whichever flags and defaults."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = cached_first(AutoImageProcessor.from_pretrained, name, trust_remote_code=False)
    plain = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = np.array(processor(images=plain, return_tensors="pt")["pixel_values"].tolist())
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    bgr = bool(red[2] > (black[2] + white[2]) / 2)
    order = slice(None, None, -1 if bgr else 1)
    mean, std = (-black / (white - black))[order], 1 / (white - black)[order]
    # Rounded, so that the last bits of another version's arithmetic do not change the identity.
    return {
        "mean": [round(value, 4) + 0.0 for value in mean.tolist()],
        "std": [float(f"{value:.4g}") for value in std],
        "bgr": bgr,
    }


def _pooled(model: Any, output: Any) -> Tensor | None:
    """The model's own; or the mean, if it has no class token either."""
    pooled, last = getattr(output, "pooler_output", None), output.last_hidden_state
    has_token = any("cls_token" in n or "class_embedding" in n for n, _ in model.named_parameters())
    return last.mean(1) if pooled is None and last.ndim == 3 and not has_token else pooled
