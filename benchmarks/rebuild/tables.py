"""Solving a site's sums for its table's rows.

The attacker is told more than a coordinator knows: each row's label and gaps, which rows and cells
are in which sums, which columns are flags, and the site's own intercept in the additive model. The
baseline is told the same, and each class's exact mean and covariance in place of the sums.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.rebuild.listening import Heard
from benchmarks.rebuild.solving import Equation, Nearness, nearness, solved
from client_app.site import Site
from fedsift import protocol
from fedsift.common.records import Array
from fedsift.models.inputs import Inputs
from fedsift.privacy.small_cells import has_few_values
from fedsift.privacy.vectors import Arrays
from fedsift.schema import frame
from fedsift.values import Contribution, Moments, Total
from strategies.maths import factors
from strategies.method import method_of
from strategies.sift.estimators.additive import Design, Rows
from strategies.sift.statistics.additive import Curvature, _progress
from strategies.statistic import Totals

TABLE = "table"
_ROUGH = 0.2
"""The weight of the scatter's products, which are rounded to 6 bits."""


class Sitting(NamedTuple):
    """What was heard in a run or a visit, and the site as it was then."""

    heard: list[Heard]
    site: Site


class Attack:
    def __init__(self, sittings: list[Sitting]) -> None:
        """The unknowns are the last sitting's training rows, in deviations from their mean."""
        requests = [request for sitting in sittings for request, _ in sitting.heard]
        self._terms = next(r.terms for r in requests if isinstance(r, protocol.Describe))
        self._schema = [r.schema_ for r in requests if isinstance(r, protocol.Setup)][-1]
        samples = sittings[-1].site.data.training.samples
        self._position = {name: row for row, name in enumerate(samples.ids)}
        self._targets = samples.targets(self._schema.classes)
        self._channels = samples.columns[TABLE].channels
        values = samples.columns[TABLE].values.astype("f8")
        self._known = ~np.isnan(values)
        scale = frame.moments(values)
        self._mean, self._deviation = scale.mean.astype("f8"), frame.deviation(scale).astype("f8")
        self._truth = np.nan_to_num((values - self._mean) / self._deviation)
        self._is_flag = has_few_values(values) & (scale.variance > 0)
        self._sent = [equation for sitting in sittings for equation in self._equations(sitting)]

    @property
    def rows(self) -> int:
        return len(self._truth)

    @property
    def equations(self) -> int:
        return sum(equation(torch.tensor(self._truth)).numel() for equation in self._sent)

    def on_sums(self, first: int = 0, starts: int = 2, steps: int = 300) -> Nearness:
        """How near the best of some starts gets, to the file's rows from the `first` on."""
        return self._nearness(self._sent, first, starts, steps)

    def baseline(self, first: int = 0, starts: int = 2, steps: int = 300) -> Nearness:
        return self._nearness([self._class_moments], first, starts, steps)

    def misfit(self) -> float:
        """The largest residual at the true rows. If it is large, the attack is aimed amiss."""
        truth = torch.tensor(self._truth)
        return max((float(equation(truth).abs().max()) for equation in self._sent), default=0.0)

    def _nearness(self, equations: list[Equation], first: int, starts: int, steps: int) -> Nearness:
        rows = [row for name, row in self._position.items() if int(name) >= first]
        tries = [self._try(equations, seed, steps) for seed in range(starts)]
        guess, _ = min(tries, key=lambda attempt: attempt[1])
        return nearness(self._truth[rows], guess[rows], self._targets[rows].argmax(axis=1))

    def _try(self, equations: list[Equation], seed: int, steps: int) -> tuple[Array, float]:
        """Flags are drawn to their values, ever more firmly, and end on one."""
        flags = np.flatnonzero(self._is_flag)
        levels = np.zeros((len(flags), 3))
        for index, column in enumerate(flags):
            levels[index] = np.resize(np.unique(self._truth[self._known[:, column], column]), 3)

        def off_levels(guess: Tensor, firmness: float) -> Tensor:
            distances = (guess[:, flags, None] - torch.tensor(levels)).abs()
            return firmness * distances.min(dim=2).values

        guess = np.random.default_rng(seed).normal(size=self._truth.shape)
        for firmness in (0.0, 0.1, 1.0):
            drawn: list[Equation] = [*equations, partial(off_levels, firmness=firmness)]
            guess, loss = solved(guess, drawn, steps)
        nearest = np.abs(guess[:, flags, None] - levels).argmin(axis=2)
        guess[:, flags] = levels[np.arange(len(flags)), nearest]
        return guess * self._known, loss

    def _class_moments(self, guess: Tensor) -> Tensor:
        residuals = []
        for rows in self._targets.T:
            known, truth = torch.tensor(self._known[rows]), torch.tensor(self._truth[rows])
            ours = guess[rows] * known
            residuals += [(ours - truth).sum(dim=0), (ours.T @ ours - truth.T @ truth).ravel()]
        return torch.cat(residuals)

    # ---- What was sent, as functions of the rows ----

    def _equations(self, sitting: Sitting) -> Iterator[Equation]:
        data = sitting.site.data
        for request, reply in sitting.heard:
            if isinstance(reply, protocol.Description) and reply.profile:
                if TABLE in reply.profile.moments:
                    yield self._of_moments(sitting.site, reply.profile.moments[TABLE])
            elif isinstance(request, protocol.Setup):
                inputs = data.inputs_to_summarise(data.training, [TABLE], request.schema_)
                if isinstance(reply, protocol.Signatures) and TABLE in reply.contributions:
                    yield from self._of_contribution(inputs, reply.contributions[TABLE])
                elif isinstance(reply, protocol.Summand) and len(inputs.samples):
                    yield from self._of_summand(inputs, self._totals(sitting, request), reply)

    def _of_moments(self, site: Site, sent: Moments) -> Equation:
        table = site.data.training.only([TABLE])
        rows = self._rows(table.ids)
        columns = [self._channels.index(name) for name in table.columns[TABLE].channels]
        told = (table.columns[TABLE].values - self._mean[columns]) / self._deviation[columns]
        is_unknown = torch.tensor(np.isclose(told, self._truth[rows][:, columns]))
        given = torch.tensor(np.nan_to_num(told))
        mean = (sent.mean - self._mean[columns]) / self._deviation[columns]
        squares = sent.variance / self._deviation[columns] ** 2 + mean**2
        sums = torch.tensor(np.r_[mean, squares] * np.tile(sent.channel_counts, 2))

        def equation(guess: Tensor) -> Tensor:
            values = torch.where(is_unknown, guess[rows][:, columns], given)
            return torch.cat([values.sum(dim=0), values.square().sum(dim=0)]) - sums

        return equation

    def _of_contribution(self, inputs: Inputs, sent: Contribution) -> Iterator[Equation]:
        assert sent.signature and sent.scatter
        cells = self._cells(inputs)
        members = torch.tensor(inputs.targets[:, sent.signature.classes], dtype=torch.float64)
        counts = members.sum(dim=0)[:, None]
        means = torch.tensor(sent.signature.vectors, dtype=torch.float64)
        scatter, rank = torch.tensor(factors.matrix(sent.scatter)), len(sent.scatter.steps)
        deviations = torch.tensor(np.sqrt(frame.floored(sent.scatter.diagonal.astype("f8"))))
        scaled = scatter / deviations / deviations[:, None]
        leading = torch.linalg.eigh(scaled).eigenvectors.flip(1)[:, :rank] / deviations[:, None]

        def equation(guess: Tensor) -> Tensor:
            embeddings = cells(guess).asinh()
            residuals = embeddings - members @ means
            gap = residuals.T @ residuals - scatter
            along = _ROUGH * (gap @ leading * deviations.mean()).ravel()
            return torch.cat([(members.T @ embeddings - counts * means).ravel(), gap.diag(), along])

        yield equation

    def _of_summand(
        self, inputs: Inputs, totals: Totals, sent: protocol.Summand
    ) -> Iterator[Equation]:
        format = totals.query().format
        arrays: Arrays = format.decode(format.unpack(sent.vector))
        if not arrays[TABLE, "counts"].any():
            return
        design = Curvature().designs(totals)[TABLE]
        matrix = design.blurred(inputs.cells(TABLE), inputs.patients(TABLE), inputs.fewest(TABLE))
        rows = Rows(design.link, matrix, inputs.targets, np.ones(len(matrix)), own_intercept=True)
        is_curvature = sent.statistic == Curvature.name
        point = arrays[TABLE, "start"] if is_curvature else _progress(totals)[TABLE].descent.point
        derivatives, _ = rows.at(point)
        to_logits = torch.tensor(design.link.to_logits)
        chances = derivatives.residuals @ design.link.to_logits + inputs.targets
        offsets = np.log(chances.clip(1e-300)) - matrix @ point @ design.link.to_logits
        offset = torch.tensor(np.median(offsets - offsets.mean(axis=1, keepdims=True), axis=0))
        terms, targets = self._terms_of(inputs, design, matrix), torch.tensor(1.0 * inputs.targets)

        def equation(guess: Tensor) -> Tensor:
            values = terms(guess)
            chances = (values @ torch.tensor(point) @ to_logits + offset).softmax(dim=1)
            if not is_curvature:
                gradient = values.T @ (chances - targets) @ to_logits.T
                return (gradient - torch.tensor(arrays[TABLE, "gradient"])).ravel()
            products = (values.T * (chances * (1 - chances)).sum(dim=1)) @ values
            held = products[0, 0] + design.link.outputs * rows.intercept_penalty
            entries = (products - products[0].outer(products[0]) / held)[design.blocks]
            moments = torch.tensor(arrays[TABLE, "moments"][:-1])
            return (entries - moments)[moments != 0]

        yield equation

    def _cells(self, inputs: Inputs) -> Equation:
        """The rows as the frame standardises them, with zeros in their gaps."""
        rows, scale = self._rows(inputs.samples.ids), inputs.schema.moments[TABLE]
        channels = inputs.schema.modalities[TABLE].channels
        is_own = torch.tensor([name in self._channels for name in channels])
        columns = [self._channels.index(name) if name in self._channels else 0 for name in channels]
        slope = torch.tensor(self._deviation[columns] / frame.deviation(scale))
        shift = torch.tensor((self._mean[columns] - scale.mean) / frame.deviation(scale))
        true = torch.tensor(self._truth[rows][:, columns]) * slope + shift
        is_unknown = is_own & ((true - torch.tensor(inputs.cells(TABLE))).abs() < 1e-3)
        given = torch.tensor(inputs.columns(TABLE), dtype=torch.float64)
        return lambda guess: torch.where(is_unknown, guess[rows][:, columns] * slope + shift, given)

    def _terms_of(self, inputs: Inputs, design: Design, matrix: Array) -> Equation:
        cells, curves = self._cells(inputs), design.terms
        true = torch.tensor(matrix)
        varies = true.std(dim=0) > 0
        knots, slopes, offsets = map(torch.tensor, (curves.knots, curves.slopes, curves.offsets))

        def terms(guess: Tensor) -> Tensor:
            straight = curves.squash * (cells(guess) / curves.squash).asinh()
            bent = straight[:, curves.bent, None]
            hinges = ((bent - knots).relu() - slopes * bent - offsets).flatten(1)
            gaps = true[:, 1 + straight.shape[1] : design.straight]
            return torch.where(
                varies, torch.cat([true[:, :1], straight, gaps, hinges], dim=1), true
            )

        return terms

    def _rows(self, names: Iterable[str]) -> list[int]:
        return [self._position[name] for name in names]

    def _totals(self, sitting: Sitting, request: protocol.Setup) -> Totals:
        """Those that the site had been told by this request."""
        told: list[Total] = []
        for earlier, _ in sitting.heard:
            if isinstance(earlier, protocol.Compute):
                told = told[: earlier.first] + earlier.totals
            if earlier is request:
                break
        assert isinstance(request, protocol.Compute)
        totals = method_of(self._terms).totals(request.schema_, request.sites, lambda *_: 0.0)
        for total in told:
            totals.take(total)
        return totals
