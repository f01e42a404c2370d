"""The sums of a run under epsilon.

In every stage each sample gives a vector no longer than one, made from that sample and earlier
totals alone. A unit, which is a group or a lone sample, gives the mean of its samples' vectors. So
adding or removing one moves the stage's sum by at most one, whatever it holds.

    scales    a histogram of each channel's values, which gives the frame
    reach     a histogram of distances from the origin, which gives a radius
    means     each class's count, and its sum of embeddings clipped to that radius
    spread    a histogram of distances from those rough means, which gives a tighter radius
    scatter   the same sums about the rough means, and their products
    scores    test samples, and those that the shared model gets right

Shrinking the radius step by step is the idea of CoinPress (Biswas et al., arXiv:2006.06618).
"""

import numpy as np
from scipy import sparse

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.data.splits import units_of
from fedsift.maths import metrics
from fedsift.privacy import accounting
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.schema import frame
from fedsift.values import Pooled, Total
from strategies.sift import factors
from strategies.sift.summed import histograms
from strategies.sift.summed.course import Course

SHARES = {"scales": 15, "reach": 3, "means": 20, "spread": 3, "scatter": 55, "scores": 4}
"""Of the privacy budget."""
WEIGHTS = {
    "scales": {"values": 1.0},
    "reach": {"distances": 1.0},
    "means": {"counts": 0.15, "sums": 0.85},
    "spread": {"distances": 1.0},
    "scatter": {"counts": 0.05, "sums": 0.5, "products": 0.45},
}
"""How each stage's squared length of one is shared out, within a modality."""
LEVELS = 2**20
"""To a length of one."""
BITS = 48
CLEAR = 3.0
"""Deviations of the noise by which a class must be counted, to have a mean."""
BETWEEN, FREEDOM, SUPPORT = 0.5, 100.0, 15.0
"""Noise hides how sites differ. So this share of the spread is taken to lie between them, and the
totals are worth this many samples for the covariance, and this many sites for a mean."""


class Noisy(Course):
    STAGES = tuple(SHARES)

    def scaling(self) -> tuple[str, ...]:
        return ("scales",)

    def fields(self, stage: str) -> dict[Key, Field]:
        if stage == "scores":
            return {("", "counts"): Field((2,), BITS, 1 / LEVELS)}
        shapes = self.schema.modalities
        if stage == "scales":
            shapes = {name: shape for name, shape in shapes.items() if shape.channels}
        else:
            shapes = {m: s for m, s in shapes.items() if m in self.schema.moments or not s.channels}
        found = {}
        for name, shape in shapes.items():
            sizes = {
                "values": (len(shape.channels), histograms.bins_of(shape)),
                "distances": (len(histograms.DISTANCES),),
                "counts": (self.sides,),
                "sums": (self.sides, shape.size),
                "products": (shape.size * (shape.size + 1) // 2,),
            }
            for what, weight in WEIGHTS[stage].items():
                longest = {
                    "values": len(shape.channels),
                    "counts": self.sides_each,
                    "sums": self.sides_each,
                }
                step = (longest.get(what, 1) * len(shapes) / weight) ** 0.5 / LEVELS
                found[name, what] = Field(sizes[what], BITS, step)
        return found

    def rho(self, stage: str) -> float:
        assert self.privacy.epsilon
        whole = accounting.rho_of(self.privacy.epsilon, self.privacy.delta)
        return whole * SHARES[stage] / sum(SHARES[each] for each in self.stages)

    def sensitivity(self, stage: str) -> float:
        """In levels, with room for float32, and for rounding to move each number by one more."""
        return float(1.001 * LEVELS + self.format(stage).length ** 0.5)

    def sigma(self, stage: str) -> float:
        """In levels: the noise that a total must hold."""
        return accounting.sigma_of(self.rho(stage), self.sensitivity(stage))

    # ---- A site's part ----

    def summand(self, samples: Samples) -> Arrays:
        """`samples` are as they were read, since any screening would let one decide on another."""
        found: Arrays = {}
        weights, wanted = _weights(samples), {name for name, _ in self.format(self.stage).fields}
        inputs, targets = self.inputs(samples), samples.targets(self.layout.classes)
        for name in sorted(wanted & set(samples.columns)):
            if self.stage == "scales":
                shape = self.layout.modalities[name]
                found[name, "values"] = histograms.of_values(samples.columns[name], shape, weights)
                continue
            present = np.flatnonzero(inputs.present(name))
            for batch in chunks.batches(
                len(present), self.sides + inputs.embeddings(name).shape[1]
            ):
                rows = present[batch]
                points, sides = inputs.embeddings(name)[rows], self.labels.sides(targets[rows])
                for what, part in self._parts(name, points, sides, weights[rows]).items():
                    found[name, what] = found.get((name, what), 0) + part
        return found

    def _parts(self, name: str, points: Array, sides: Array, weights: Array) -> dict[str, Array]:
        members = sparse.csr_array(sides)
        gaps = np.nan_to_num(points).astype("f8")
        if self.stage in ("spread", "scatter"):
            gaps -= members @ self._rough(name) / self.sides_each
        lengths = np.linalg.norm(gaps, axis=1)
        if self.stage in ("reach", "spread"):
            return {"distances": histograms.of_distances(lengths, weights)}
        gaps /= np.maximum(lengths, self._radius(name, self.stage))[:, None]
        found = {"counts": members.T @ weights, "sums": members.T @ (gaps * weights[:, None])}
        if self.stage == "scatter":
            upper, doubled = _upper(gaps.shape[1])
            found["products"] = ((gaps.T * weights) @ gaps)[upper] * doubled
        return found

    def results(self, test: Samples) -> Arrays:
        """A site's own model knows its training samples exactly, so its score cannot leave."""
        if not (len(test) and (model := self.shared_model())):
            return {}
        found = model.probabilities(self.inputs(test), np.arange(len(test)))
        right = metrics.hits(test.targets(self.layout.classes), model.fusion.decide(found))
        return {("", "counts"): np.array([right, ~right]) @ _weights(test)}

    # ---- What follows from the totals ----

    def learn(self, stage: str) -> None:
        for key, counts in self.found[stage].items() if stage == "scales" else ():
            name = key[0]
            shape, moments = histograms.scales(
                self.layout.modalities[name], counts, self._noise(stage, key)
            )
            if moments:
                self.schema = self.schema.but(
                    modalities=self.schema.modalities
                    | {name: shape.but(frame_width=frame.width(shape))},
                    moments=self.schema.moments | {name: moments},
                )

    def pooled(self, found: dict[str, Arrays]) -> dict[str, Pooled]:
        made = {}
        for name in sorted({name for name, _ in found["scatter"]}):
            counts, means, errors, covariance = self.estimates(name, found)
            if counts.any():
                width, error = len(covariance), np.average(errors, weights=counts)
                made[name] = Pooled(
                    counts=counts.astype("f4"),
                    means=means.astype("f4"),
                    support=(SUPPORT * (counts > 0)).astype("f4"),
                    within=factors.factor((1 - BETWEEN) * covariance, width),
                    freedom=min(FREEDOM, counts.sum()),
                    between=factors.factor(BETWEEN * covariance + error * np.eye(width), width),
                )
        return made

    def estimates(self, name: str, found: dict[str, Arrays]) -> tuple[Array, Array, Array, Array]:
        """Class counts, zero where noise hides them; means; the variance of the noise in each
        dimension of those; and the covariance about them."""
        last, radius = found["scatter"], self._radius(name, "scatter")
        noise = {what: self._noise("scatter", (name, what)) for what in WEIGHTS["scatter"]}
        first_noise = self._noise("means", (name, "counts"))
        earlier = noise["counts"] ** 2 / (noise["counts"] ** 2 + first_noise**2)
        earlier *= self._total("means").sites == self._total("scatter").sites
        counts = earlier * found["means"][name, "counts"] + (1 - earlier) * last[name, "counts"]
        counts *= counts > max(CLEAR * noise["counts"] * (1 - earlier) ** 0.5, 0.5)
        steps = radius * last[name, "sums"] / np.maximum(counts, 1)[:, None] * (counts > 0)[:, None]
        errors = (radius * noise["sums"] / np.maximum(counts, 1)) ** 2

        width, number = steps.shape[1], max(counts.sum() / self.sides_each, 1)
        (upper, doubled), products = _upper(width), np.zeros((width, width))
        products[upper] = products[upper[::-1]] = last[name, "products"] / doubled
        covariance = radius**2 * products / number
        covariance -= (steps.T * counts) @ steps / number * self.labels.exclusive
        edge = radius**2 * noise["products"] / number * np.sqrt(2 * width)
        return counts, self._rough(name) + steps, errors, _denoised(covariance, edge, radius)

    def accuracy(self) -> float | None:
        """The shared model's, if the noise leaves it within ten points."""
        right, wrong = self.found["scores"]["", "counts"].clip(0)
        clear = self._total("scores").sites and right + wrong > 10 * self._noise(
            "scores", ("", "counts")
        )
        return float(right / (right + wrong)) if clear else None

    @property
    def sides_each(self) -> int:
        """The sides that every sample is on."""
        return 1 if self.labels.exclusive else len(self.layout.classes)

    def _total(self, stage: str) -> Total:
        return self.totals[self.stages.index(stage)]

    def _noise(self, stage: str, key: Key) -> float:
        """Its deviation in one number of a total."""
        total = self._total(stage)
        spare = (total.sites / total.threshold) ** 0.5
        return float(self.sigma(stage) * spare * self.format(stage).fields[key].step)

    def _radius(self, name: str, stage: str) -> float:
        before = self.stages[self.stages.index(stage) - 1]
        return histograms.usual_distance(self.found[before][name, "distances"])

    def _rough(self, name: str) -> Array:
        """(sides, width). With several labels, every side has the mean of all samples."""
        counts, sums = (self.found["means"][name, what] for what in ("counts", "sums"))
        noise = self._noise("means", (name, "counts"))
        overall = sums.sum(axis=0) / max(counts.sum(), CLEAR * noise, 1)
        own = sums / np.maximum(counts, 1)[:, None]
        clear = (counts > CLEAR * noise) & self.labels.exclusive
        return self._radius(name, "means") * np.where(clear[:, None], own, overall)


def _weights(samples: Samples) -> Array:
    units = units_of(samples.groups or [""] * len(samples))
    return 1 / np.bincount(units)[units]


def _upper(width: int) -> tuple[tuple[Array, ...], Array]:
    """A symmetric matrix's upper triangle, and the factors that make it as long as the whole."""
    upper = np.triu_indices(width)
    return upper, np.where(upper[0] == upper[1], 1, 2**0.5)


def _denoised(covariance: Array, edge: float, radius: float) -> Array:
    """Noise alone has eigenvalues up to `edge`, and lifts a true one v to v + edge^2 / 4v.

    Those below the edge are lost, and share what the others leave of the radius.
    """
    values, vectors = np.linalg.eigh(covariance)
    clear = (values > edge) * (values + np.sqrt((values**2 - edge**2).clip(0))) / 2
    rest = min(edge / 2, max(radius**2 - clear.sum(), 0.1 * radius**2) / len(values))
    return (vectors * np.maximum(clear, rest)) @ vectors.T
