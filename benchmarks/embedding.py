"""Embedding speed against a plain float32 DataLoader loop: python -m benchmarks.embedding DATA"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel

from benchmarks.tasks import print_table
from fedsift.data.federation import open_federation, reading_of
from fedsift.data.samples import Column, Media, Samples
from fedsift.models import embedders
from fedsift.models.pretrained.vision import IMAGENET, across_depth
from fedsift.records import Array
from fedsift.settings import Settings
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
    each = np.split(embeddings, np.cumsum([len(site) for site in sites])[:-1])
    means = [class_means(e, site.targets(classes)) for e, site in zip(each, sites, strict=True)]
    return list(agglomerate(overlap_aware([m for m in means if m])).labels)


def main(data: Path) -> None:
    settings = Settings(data=str(data / "busi"))
    federation, reading = open_federation(settings), reading_of(settings)
    sites = [federation.samples(name) for name in federation.names]
    files = [file for site in sites for file in site.columns["image"].values]
    model = AutoModel.from_pretrained(settings.embedder, use_kernels=False).eval()
    shape = embedders.describe(Column.of_items("image", files), reading)

    def ours(chunk: list[Media]) -> Array:
        return embedders.embed(Column.of_items("image", chunk), shape, None, reading)

    ways = {"plain loop": lambda chunk: plain_loop(model, chunk), "fedsift": ours, "again": ours}
    seconds, found = dict.fromkeys(ways, 0.0), {way: [np.empty((0, shape.width))] for way in ways}
    with tempfile.TemporaryDirectory() as os.environ["FEDSIFT_CACHE"]:
        for start in range(0, len(files), 64):  # in turns, so that both meet the same load
            for way, embed in ways.items():
                began = time.perf_counter()
                found[way].append(embed(files[start : start + 64]))
                seconds[way] += time.perf_counter() - began
    reference = groups(sites, np.concatenate(found["plain loop"]))
    print_table(
        [f"{len(files)} images", "ms per image", "times as fast", "same FMCL groups"],
        (
            [
                way,
                f"{1000 * seconds[way] / len(files):.1f}",
                f"{seconds['plain loop'] / seconds[way]:.2f}",
                groups(sites, np.concatenate(found[way])) == reference,
            ]
            for way in ways
        ),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
