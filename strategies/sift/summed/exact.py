"""The sums of a run with a secure sum and no noise. They add up to a plain run's, in one group.

A mask hides a number only within a fixed range, and costs bits by the size of that range. So each
stage finds the range of the next: sizes, then scales, then variances, then the whole scatter.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.maths import metrics
from fedsift.models.inputs import Inputs
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.protocol import FinalScores
from fedsift.schema import frame, tables
from fedsift.values import Moments, Pooled
from strategies.sift import trials
from strategies.sift.pooling import pooled
from strategies.sift.summed.course import Course, Outcome
from strategies.sift.sums import Sums, Totals
from strategies.site import summaries

OCTAVES = np.arange(-40, 48)
FAR = 3
"""Octaves from the median site's size past which a site's channel stays out of the scales."""
LEADING = 48
"""How sites differ is summed in full for this many of the scatter's leading directions, and for the
rest only along each."""
COUNTS = ("correct", "alone_correct", "majority_correct", "rare", "rare_correct")
_FINE = 2.0**-20


class Exact(Course):
    STAGES = ("sizes", "scales", "means", "scatter", "between", "trials", "scores")

    def scaling(self) -> tuple[str, ...]:
        return ("sizes",)

    def fields(self, stage: str) -> dict[Key, Field]:
        classes, votes = len(self.layout.classes), self.sites.bit_length() + 1
        if stage == "trials":
            return {("", "trials"): Field(trials.tallied(None).shape, 48, 2.0**-10)}
        if stage == "scores":
            none = np.zeros((0, classes), bool)
            return {
                ("", "counts"): Field((len(COUNTS) + 2,), 32),
                ("", "confusion"): Field(self.labels.confusion(none, none).shape, 32),
                ("", "histograms"): Field((classes, 2, metrics.BINS), 32),
            }
        found = {("", "whole"): Field((2,), votes)} if stage == "sizes" else {}
        for name, shape in self.schema.modalities.items():
            channels, width = len(shape.channels), shape.size
            own: dict[str, Field] = {}
            if stage == "sizes" and channels:
                own = {"votes": Field((channels, len(OCTAVES)), votes)}
            elif stage == "scales" and (channels or shape.width > frame.WIDEST):
                size = self._size(name) if channels else np.ones(shape.width)
                own = {"powers": Field((3, len(size)), 64, np.r_[[size**0, size, size**2]] * _FINE)}
            elif stage == "means":
                own = {
                    "counts": Field((4, self.sides), 56, _FINE),
                    "means": Field((self.sides, width), 26 + votes, 2.0**-14),
                    "variances": Field((2, width), 64, _FINE),
                }
            elif stage == "scatter":
                # Each site rounds, so more sites need finer steps for the same total.
                bits, upper = max(11, int(9.5 + np.log2(self.sites) / 2)), np.triu_indices(width, 1)
                unit = self._unit(name)
                own = {
                    "diagonal": Field((width + 1,), 64, _FINE),
                    "products": Field(
                        upper[0].shape, bits, np.outer(unit, unit)[upper] * 2.2 / 2**bits
                    ),
                }
            elif stage == "between":
                bound = (self.found["means"][name, "variances"][1] / self._unit(name) ** 2).sum()
                lead, step = min(LEADING, width), (4 * self._excess(name) + 1e-6 * bound) / 2**24
                own = {
                    "trust": Field((1,), 48, 2.0**-16),
                    "products": Field((lead * (lead + 1) // 2 + width - lead,), 24, step + 1e-30),
                }
            found |= {(name, what): field for what, field in own.items()}
        return found

    # ---- A site's part ----

    def summand(self, samples: Samples, rows: dict[str, Array], own: Inputs | None) -> Arrays:
        """From these `rows` of each modality. Once there is a frame, `own` reads them in it."""
        if self.stage in ("sizes", "scales"):
            return dict(self._moments(samples, rows))
        assert own
        found: Arrays = {}
        targets = samples.targets(self.layout.classes)
        for name, chosen in rows.items():
            sums = Sums.of(own.embeddings(name)[chosen], targets[chosen], self.labels)
            found |= {(name, what): array for what, array in self._parts(name, sums).items()}
        return found

    def _moments(self, samples: Samples, rows: dict[str, Array]) -> Iterator[tuple[Key, Array]]:
        whole = len(samples.classes) == len(self.layout.classes)
        if self.stage == "sizes":
            yield ("", "whole"), np.array([whole, 1])
        else:
            for name, own in summaries.wide_moments(samples, rows, self.reading).items():
                yield (name, "powers"), _powers(own)
        for name, own in summaries.channel_moments(samples, rows).items():
            if (shape := self.layout.modalities[name]).flexible:
                own = tables.aligned_moments(own, samples.columns[name].channels, shape.channels)
            size = np.hypot(own.mean, np.sqrt(own.variance), dtype="f8")
            octave = np.log2(size.clip(2.0 ** OCTAVES[0], 2.0 ** OCTAVES[-1]))
            if self.stage == "sizes":
                yield (name, "votes"), (np.rint(octave)[:, None] == OCTAVES) & (size > 0)[:, None]
                continue
            above = octave - np.log2(self._size(name))
            up, down = (FAR + 4 * each for each in (self._partial, self._partial or not whole))
            far = (above > up) | ((above < -down) & (own.variance > 0) & (own.count >= 10))
            yield (name, "powers"), _powers(own) * (~far | frame.is_share(own))

    def _parts(self, name: str, sums: Sums) -> dict[str, Array]:
        own = Totals.of(sums)
        if self.stage == "means":
            return {
                "counts": np.array([own.counts, own.trust, own.trust_squared, own.noise]),
                "means": own.means,
                "variances": np.array([own.scatter.diagonal(), own.products.diagonal()]),
            }
        if self.stage == "scatter":
            return {
                "diagonal": np.r_[own.scatter.diagonal(), own.freedom],
                "products": own.scatter[np.triu_indices(len(own.scatter), 1)],
            }
        gaps = (sums.means - self._centres(name, self.found)) / self._unit(name) @ self._axes(name)
        products, lead = (gaps.T * own.trust) @ gaps, min(LEADING, len(gaps.T))
        kept = np.r_[products[np.triu_indices(lead)], products.diagonal()[lead:]]
        return {"trust": own.trust.sum(keepdims=True), "products": kept}

    def results(self, outcome: Outcome, labelled: bool) -> Arrays:
        if self.stage == "trials":
            return {("", "trials"): trials.tallied(outcome.trials)}
        _, scores, tested = outcome
        assert scores
        counts = [*(getattr(scores, each) for each in COUNTS), tested, tested * labelled]
        return {
            ("", "counts"): np.array(counts),
            ("", "confusion"): scores.confusion,
            ("", "histograms"): scores.histograms,
        }

    # ---- What follows from the totals ----

    def learn(self, stage: str) -> None:
        for (name, _), powers in self.found[stage].items() if stage == "scales" else ():
            if (counts := np.rint(powers[0]).clip(0)).any():
                mean = powers[1] / np.maximum(counts, 1)
                own = Moments(
                    count=int(counts.max()),
                    mean=mean.astype("f4"),
                    variance=(powers[2] / np.maximum(counts, 1) - mean**2)
                    .clip(0, 1e29)
                    .astype("f4"),
                    counts=None if counts.min() == counts.max() else counts.astype("i8"),
                )
                if self.layout.modalities[name].channels:
                    own = own.but(limit=frame.LIMIT, partial=self._partial)
                    self.schema = self.schema.but(moments=self.schema.moments | {name: own})
                else:
                    self.schema = self.schema.but(wide=self.schema.wide | {name: own})

    def totals_of(self, name: str, found: dict[str, Arrays]) -> Totals:
        counts, trust, trust_squared, noise = found["means"][name, "counts"].clip(0)
        axes, lead = (
            self._axes(name) * self._unit(name)[:, None],
            min(LEADING, len(self._unit(name))),
        )
        kept, upper = found["between"][name, "products"], np.triu_indices(lead)
        between = np.diag(np.r_[np.zeros(lead), kept[len(upper[0]) :]])
        between[upper] = between[upper[::-1]] = kept[: len(upper[0])]
        # Sites that dropped out before the last stage are made up for in proportion.
        between *= trust.sum() / max(found["between"][name, "trust"].sum(), 1e-3)
        centres, usual = self._centres(name, found), self._centres(name, self.found)
        about = (centres.T * trust) @ centres - ((centres - usual).T * trust) @ (centres - usual)
        return Totals(
            counts=np.rint(counts),
            scatter=self._scatter(name, found),
            freedom=float(found["scatter"][name, "diagonal"][-1].clip(0)),
            trust=trust,
            trust_squared=trust_squared,
            means=found["means"][name, "means"],
            products=axes @ between @ axes.T + about,
            noise=noise,
        )

    def pooled(self, found: dict[str, Arrays]) -> dict[str, Pooled]:
        held = (m for m in self.schema.modalities if found["means"][m, "counts"][0].sum() > 0.5)
        return {m: each for m in held if (each := pooled(self.totals_of(m, found)))}

    def advice(self) -> dict[str, float]:
        if "trials" not in self.found or not self.found["trials"]["", "trials"].any():
            return super().advice()
        return trials.advised(self.found["trials"]["", "trials"])[0]._asdict()

    def scores(self) -> tuple[FinalScores, int, int]:
        """Over all sites; the test samples; and those at sites with labels."""
        found: dict[str, Any] = {
            key[1]: each.astype("i8") for key, each in self.found["scores"].items()
        }
        *counts, tested, comparable = found.pop("counts").clip(0).tolist()
        total = FinalScores.model_construct(**dict(zip(COUNTS, counts, strict=True)), **found)
        return total, tested, comparable

    @property
    def _partial(self) -> bool:
        whole, sites = self.found["sizes"]["", "whole"]
        return not (whole >= 3 or 2 * whole > sites)

    def _size(self, name: str) -> Array:
        """For each channel, the median site's root mean square, to the nearest power of two."""
        votes = self.found["sizes"][name, "votes"].cumsum(axis=1)
        middle = (2 * votes >= votes[:, -1:]).argmax(axis=1)
        return np.where(votes[:, -1] > 0, 2.0 ** OCTAVES[middle], 1)

    def _unit(self, name: str) -> Array:
        """No product in the scatter is larger than that of two of these."""
        return np.sqrt(frame.floored(self.found["means"][name, "variances"][0].clip(0)))

    def _centres(self, name: str, found: dict[str, Arrays]) -> Array:
        counts, trust = found["means"][name, "counts"][:2]
        return found["means"][name, "means"] * ((counts > 0.5) / np.maximum(trust, 1e-3))[:, None]

    def _excess(self, name: str) -> float:
        """The trace of what the stage 'between' sums, which bounds all of it."""
        found = self.found["means"]
        about = found[name, "counts"][1] @ self._centres(name, self.found) ** 2
        return float(((found[name, "variances"][1] - about).clip(0) / self._unit(name) ** 2).sum())

    def _scatter(self, name: str, found: dict[str, Arrays]) -> Array:
        diagonal = found["scatter"][name, "diagonal"][:-1].clip(0)
        scatter, upper = np.diag(diagonal), np.triu_indices(len(diagonal), 1)
        scatter[upper] = scatter[upper[::-1]] = found["scatter"][name, "products"]
        return scatter

    def _axes(self, name: str) -> Array:
        """The scatter's directions, the largest first, with signs that every machine agrees on."""
        unit = self._unit(name)
        axes = np.linalg.eigh(self._scatter(name, self.found) / unit / unit[:, None])[1][:, ::-1]
        return axes * np.where(np.sin(np.arange(1, len(unit) + 1) ** 2) @ axes < 0, -1, 1)


def _powers(own: Moments) -> Array:
    counts, mean = own.count if own.counts is None else own.counts, own.mean.astype("f8")
    return np.array([np.ones_like(mean), mean, own.variance + mean**2]) * counts
