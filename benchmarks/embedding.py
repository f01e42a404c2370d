"""Embedding speed against plain float32 loops: python -m benchmarks.embedding DATA [KIND]"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel, AutoTokenizer

from benchmarks.tasks import print_table
from fedsift.common.records import Array
from fedsift.config.settings import Settings
from fedsift.data.columns import Column, Media
from fedsift.data.federation import open_federation, reading_of
from fedsift.data.samples import Samples
from fedsift.models import embedders
from fedsift.models.pretrained.vision import IMAGENET, across_depth
from strategies.maths.distances import overlap_aware
from strategies.maths.grouping import agglomerate
from strategies.site.summaries import class_means


class Images(Dataset[torch.Tensor]):
    def __init__(self, files: list[Media]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.files[index].path).convert("RGB").resize((224, 224))
        pixels = (np.asarray(image) / 255 - IMAGENET["mean"]) / IMAGENET["std"]
        return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)


@torch.inference_mode()
def plain_loop(model: torch.nn.Module, files: list[Media]) -> Array:
    batches = []
    for batch in DataLoader(Images(files), batch_size=32):
        output = model(batch, output_hidden_states=True)
        last = output.last_hidden_state
        batches.append(across_depth(last[:, 0], [*output.hidden_states[1:-1], last]))
    return torch.cat(batches).numpy()


def groups(sites: list[Samples], embeddings: Array) -> list[int]:
    classes = sorted({label for site in sites for label in site.classes})
    by_site = np.split(embeddings, np.cumsum([len(site) for site in sites])[:-1])
    means = [class_means(e, site.targets(classes)) for e, site in zip(by_site, sites, strict=True)]
    return list(agglomerate(overlap_aware([m for m in means if m])).labels)


def images(data: Path) -> None:
    settings = Settings(data=str(data / "busi"))
    federation, reading = open_federation(settings), reading_of(settings)
    sites = [federation.samples(name) for name in federation.names]
    files = [file for site in sites for file in site.columns["image"].values]
    model = AutoModel.from_pretrained(settings.embedder, use_kernels=False).eval()
    shape = embedders.describe(Column.of_items("image", files), reading)

    def ours(chunk: list[Media]) -> Array:
        return embedders.embed(Column.of_items("image", chunk), shape, None, reading)

    ways = {"plain loop": lambda chunk: plain_loop(model, chunk), "fedsift": ours, "again": ours}
    seconds, embeddings = (
        dict.fromkeys(ways, 0.0),
        {way: [np.empty((0, shape.width))] for way in ways},
    )
    with tempfile.TemporaryDirectory() as os.environ["FEDSIFT_CACHE"]:
        for start in range(0, len(files), 64):  # in turns, so that both meet the same load
            for way, embed in ways.items():
                began = time.perf_counter()
                embeddings[way].append(embed(files[start : start + 64]))
                seconds[way] += time.perf_counter() - began
    reference = groups(sites, np.concatenate(embeddings["plain loop"]))
    print_table(
        [f"{len(files)} images", "ms per image", "times as fast", "same FMCL groups"],
        (
            [
                way,
                f"{1000 * seconds[way] / len(files):.1f}",
                f"{seconds['plain loop'] / seconds[way]:.2f}",
                groups(sites, np.concatenate(embeddings[way])) == reference,
            ]
            for way in ways
        ),
    )


@torch.inference_mode()
def sorted_batches(model: Any, tokenizer: Any, texts: list[str]) -> Array:
    order, embeddings = np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), 32):
        batch = [texts[row] for row in order[start : start + 32]]
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        hidden = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        embeddings.append(torch.nn.functional.normalize(hidden.sum(1)))
    return torch.cat(embeddings).numpy()[order.argsort()]


def timed(column: Column, settings: Settings) -> tuple[float, Array]:
    """With the model loaded, and nothing in the cache."""
    shape = embedders.describe(column, reading := reading_of(settings))
    with tempfile.TemporaryDirectory() as os.environ["FEDSIFT_CACHE"]:
        began = time.perf_counter()
        embeddings = embedders.embed(column, shape, None, reading)
        return time.perf_counter() - began, embeddings


def texts(data: Path) -> None:
    lines = list(dict.fromkeys(pd.read_csv(data / "meld/train_sent_emo.csv")["Utterance"]))[:4000]
    name = Settings().text_embedder
    model, tokenizer = AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    sorted_batches(model, tokenizer, lines[:64])
    began = time.perf_counter()
    reference = sorted_batches(model, tokenizer, lines)
    ways = {"length-sorted batches": (time.perf_counter() - began, reference)}
    for precision in ("auto", "float32"):
        settings = Settings.parse({"precision": precision})
        ways[f"fedsift, {precision}"] = timed(Column.of_items("text", lines), settings)
    plain = ways["length-sorted batches"][0]
    print_table(
        [f"{len(lines)} texts", "ms per text", "times as fast", "least cosine"],
        (
            [
                way,
                f"{1000 * s / len(lines):.2f}",
                f"{plain / s:.2f}",
                f"{(v * reference).sum(1).min():.4f}",
            ]
            for way, (s, v) in ways.items()
        ),
    )


def sounds(_: Path) -> None:
    rng, costs = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as folder:
        for seconds in (0.1, 0.5, 2, 8, 30):
            files = [Path(folder, f"{seconds}-{number}.wav") for number in range(8)]
            for file in files:
                soundfile.write(file, rng.normal(0, 0.1, int(16_000 * seconds)), 16_000)
            costs[seconds] = (
                timed(Column.of_items("audio", [*map(Media, files)]), Settings())[0] / 8
            )
    del costs[0.1]  # it warmed up
    print_table(
        ["seconds of sound", "ms per clip", "share of a 30 s clip's"],
        ([seconds, f"{1000 * s:.0f}", f"{s / costs[30]:.2f}"] for seconds, s in costs.items()),
    )


if __name__ == "__main__":
    for measure in (images, texts, sounds):
        if measure.__name__ in (sys.argv[2:] or [measure.__name__]):
            measure(Path(sys.argv[1]))
            print()
