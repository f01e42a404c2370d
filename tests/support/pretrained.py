"""Tiny models, saved as their makers save them."""

import json

import timm
import torch
import transformers

from tests.support.data import CLASSES

SMALL = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}


def vit(folder, mean=0.5):
    torch.manual_seed(0)
    transformers.ViTModel(
        transformers.ViTConfig(image_size=32, patch_size=8, **SMALL)
    ).save_pretrained(folder)
    config = {"size": {"height": 32, "width": 32}, "image_mean": [mean] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return str(folder)


def timm_folder(folder):
    folder.mkdir()
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return str(folder)


def bert(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CLASSES]
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **SMALL)).save_pretrained(
        folder
    )
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        folder
    )
    return str(folder)


def whisper(folder):
    sizes = {
        f"{side}_{what}": n
        for side in ("encoder", "decoder")
        for what, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = transformers.WhisperConfig(d_model=16, max_source_positions=50, **sizes)
    transformers.WhisperModel(config).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return str(folder)
