"""Sums of wide features: as they are sent, as they are pooled, and a site's discriminant."""

import hashlib

import numpy as np
from scipy.linalg import eigh

from fedsift.common.records import Array
from fedsift.models.layers import Affine
from fedsift.models.quantising import quantised, restored
from fedsift.models.wide_discriminant import WideSums
from fedsift.values import Schema, WideSummary
from strategies.sift import config


def width_of(schema: Schema, modality: str) -> int:
    """The number of wide features that are summed. They serve only one label a sample."""
    return 0 if schema.multi_label else schema.modalities[modality].wide_width


def summary(sums: WideSums, rank: int) -> WideSummary:
    """The sums with only their leading directions, in a few bits a number."""
    classes = np.flatnonzero(sums.counts)
    squares = sums.squares + 1e-10
    logs = quantised(np.log(squares)[:, None], 8)
    directions = _leading(sums, rank) / np.sqrt(squares)
    return WideSummary(
        classes=classes.tolist(),
        counts=np.rint(sums.counts[classes]).astype(int).tolist(),
        means=quantised(sums.means[classes], WideSummary.MEAN_BITS),
        log_squares=logs,
        directions=quantised(directions.T, WideSummary.DIRECTION_BITS),
    )


def rank_within(classes: list[int], width: int, room: float, most: int) -> int | None:
    """The most directions with which a summary fits into `room` bytes. None if none does."""
    for rank in range(most, -1, -1):
        if len(WideSummary.blank(classes, width, rank).pack()) + len(" wide") <= room:
            return rank
    return None


def received(sent: WideSummary, classes: int) -> WideSums:
    counts = np.zeros(classes)
    counts[sent.classes] = sent.counts
    means = np.zeros((classes, sent.width), "f4")
    means[sent.classes] = restored(sent.means)
    squares = np.exp(restored(sent.log_squares)[:, 0].clip(-30, 40))
    return WideSums(counts, means, squares, restored(sent.directions).T * np.sqrt(squares))


def _leading(sums: WideSums, rank: int) -> Array:
    """The directions along which the scaled features vary most within classes."""
    scaled = sums.directions * sums.scales()
    if not len(scaled):
        return scaled
    _, vectors = eigh(scaled @ scaled.T, driver="evd")
    return vectors.T[::-1][:rank] @ sums.directions


class WidePool:
    """Sites' wide sums, added up. Only a few sites' directions are needed, however many add."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._sites: dict[bytes, list[WideSummary]] = {}
        """By digest, which orders them whatever order they came in."""
        self._totals: list[Array] = [np.zeros(())] * 3

    def add(self, sent: WideSummary) -> None:
        self._sites.setdefault(_digest(sent), []).append(sent)
        self._totals = self._moved(sent, 1)

    def remove(self, sent: WideSummary) -> None:
        digest = _digest(sent)
        self._sites[digest].pop()
        if not self._sites[digest]:
            del self._sites[digest]
        self._totals = self._moved(sent, -1)

    def without(self, own: WideSummary | None) -> WideSums | None:
        """The other sites' sums. How their means differ counts as scatter."""
        counts, sums, squares = self._moved(own, -1) if own else self._totals
        if counts.sum() < 0.5:
            return None
        means = sums / np.maximum(counts, 1)[:, None]
        own_digest = _digest(own) if own else b""
        directions = [np.zeros((0, len(squares)))]
        for digest in sorted(self._sites.keys() - {own_digest}):
            site = received(self._sites[digest][0], self._classes)
            shifts = (site.means - means) * np.sqrt(site.counts)[:, None]
            directions += [site.directions, shifts[site.counts > 0]]
            if sum(map(len, directions)) >= config.WIDE_CANDIDATES:
                break
        within = (squares - counts @ means**2).clip(0)
        stacked = np.concatenate(directions, dtype="f4")[: 2 * config.WIDE_CANDIDATES]
        return WideSums(counts, means.astype("f4"), within, stacked)

    def _moved(self, sent: WideSummary, sign: int) -> list[Array]:
        """The counts, the class sums and the sum of squares, with a site added or taken out."""
        counts, means, squares, _ = received(sent, self._classes)
        parts = counts, counts[:, None] * means, squares + counts @ means.astype("f8") ** 2
        return [total + sign * part for total, part in zip(self._totals, parts, strict=True)]


def _digest(sent: WideSummary) -> bytes:
    return hashlib.sha256(sent.pack()).digest()


def discriminant(own: WideSums, others: WideSums | None) -> Affine:
    """From a site's sums and the others'. The further off its means lie, the more they count.

    If sites' means vary by r times the variance within a class, the squared gap between a mean of n
    samples here and one of m elsewhere is r + 1/n + 1/m such variances.
    """
    if others is None:
        return own.discriminant()
    pooled = own.joined(others)
    shared = (own.counts > 0) & (others.counts > 0)
    if not shared.any():
        return pooled.discriminant()

    squared_scales = pooled.scales() ** 2
    variance = pooled.squares @ squared_scales / pooled.counts.sum() + 1e-12
    gaps = (own.means - others.means)[shared] ** 2 @ squared_scales / variance
    by_chance = 1 / own.counts[shared] + 1 / others.counts[shared]
    excess = np.average(gaps - config.WIDE_CHANCE * by_chance, weights=own.counts[shared])
    pull = own.counts * max(excess, 0)
    own_share = pull / (1 + pull) * own.counts / (own.counts + config.WIDE_HALF_TRUST)
    means = pooled.means + own_share[:, None] * (own.means - pooled.means)
    return pooled._replace(means=means.astype("f4")).discriminant()
