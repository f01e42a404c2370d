"""The one exit. The owner's policy is applied here, and no reply leaves by another way.

It works at both ends of a recipe. Before: values that too few samples hold are blanked, and a
summary is offered only the rows that it may use. After: whatever belongs to a modality that is
withheld is taken out of the reply, the budget is enforced, and the reply is logged.
"""

import hashlib
import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from client_app.sent_log import SentLog
from fedsift import limits, protocol
from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.config.policy import Policy, budget_of
from fedsift.config.settings import listed
from fedsift.data.checks.outliers import tamed
from fedsift.data.samples import Column, Samples
from fedsift.data.splits import kinds_of
from fedsift.errors import UserError
from fedsift.protocol import Reply, Request
from fedsift.schema import tables
from fedsift.schema.frame import TABLE_WIDTH
from fedsift.values import Plan
from strategies.site.summaries import most_directions

SOLVABLE = 2 * TABLE_WIDTH
"""With fewer numbers than this in a class's rows, its mean in the frame may determine them."""


class Screened:
    """Samples as recipes see them, without values that are wild or that too few of them hold."""

    def __init__(self, samples: Samples, private: set[str], fewest: int) -> None:
        self._targets, self._fewest = samples.targets(samples.classes), fewest
        self.wild: dict[str, list[str]] = {}
        columns = {}
        for name, column in samples.columns.items():
            # A rare value has no say in which are wild, and losing wild ones can make others rare.
            column, wild = tamed(
                column if name in private else self._blanked(column), samples.labels
            )
            columns[name] = column if name in private else self._blanked(column)
            self.wild |= {name: wild} if wild else {}
        self.samples = replace(samples, columns=columns)
        self.held = {name for name, column in columns.items() if column.present.any()}
        self.shareable = {m for m in self.held - private if columns[m].present.sum() >= fewest}

    @cached_property
    def summarised(self) -> dict[str, Array]:
        """For each modality that may be summarised, the rows that may be."""
        rows = {
            name: eligible(self._targets, np.flatnonzero(column.present), self._fewest)
            for name, column in self.samples.columns.items()
            if name in self.shareable
        }
        return {name: found for name, found in rows.items() if len(found)}

    @cached_property
    def unsummarised(self) -> dict[str, Array]:
        """The rows of modalities whose classes are all small. Their mean gives no class away."""
        names = sorted(self.shareable - set(self.summarised))
        return {name: np.flatnonzero(self.samples.columns[name].present) for name in names}

    def stirred(self, schema: protocol.Schema) -> Samples:
        """The samples with the rows of each small class of a table mixed among themselves.

        Sums of a table's curves are many more numbers than a few rows hold, and can be solved for
        those rows. After this they can be solved only for rows that nobody has.
        """
        columns = dict(self.samples.columns)
        for name, rows in self.summarised.items() if self._fewest > 1 else ():
            if columns[name].kind == "table":
                columns[name] = columns[name].aligned(schema.modalities[name])
                values, frame = columns[name].values.copy(), schema.moments[name]
                kinds = kinds_of(self._targets[rows])
                for members in (rows[kinds == kind] for kind in np.unique(kinds)):
                    if len(members) * values.shape[1] < SOLVABLE:
                        values[members] = _stir(
                            np.where(np.isnan(values[members]), frame.mean, values[members])
                        )
                columns[name] = replace(columns[name], values=values)
        return replace(self.samples, columns=columns)

    def _blanked(self, column: Column) -> Column:
        column = with_categories_of(column, self._fewest)
        while column.channels and (cells := too_rare(column, self._targets, self._fewest)).any():
            column = with_categories_of(column.without(cells), self._fewest)
        return column


class Release:
    def __init__(self, policy: Policy, samples: Samples, fewest: int, log: SentLog) -> None:
        self._budget, self._fewest, self._log = budget_of(policy), fewest, log
        self.private, self._keeps = set(listed(policy.private)), policy.log_contents
        self.training, self.unlabelled = (
            Screened(samples.take(rows, keep_empty=True), self.private, fewest)
            for rows in (samples.train_rows, samples.unlabelled_rows)
        )
        self.described = self.training if len(samples.train_rows) else self.unlabelled
        """What moments are made of. Only a site without labels summarises unlabelled samples."""

    def wild(self) -> dict[str, list[str]]:
        first, second = self.training.wild, self.unlabelled.wild
        return {m: sorted({*first.get(m, ()), *second.get(m, ())}) for m in first | second}

    def nameable(self) -> dict[str, Column]:
        """The columns whose shapes are sent. A private table names none of its categories."""
        columns = self.described.samples.columns
        return {
            name: with_categories_of(column, math.inf) if name in self.private else column
            for name, column in columns.items()
        }

    def readable(self, plan: Plan) -> list[str]:
        """The modalities that the plan's encoders may read.

        Every part of a joint encoder learns from all that it reads, so one whose parts are sent
        reads nothing that is withheld.
        """
        training = self.training
        withheld = self.private | (training.held - training.shareable)
        hidden = withheld if plan.joint and training.shareable else set()
        return [name for name in training.samples.columns if name not in hidden]

    def shares_everything(self) -> bool:
        return not (self.training.held | self.unlabelled.held) - self.training.shareable

    def send(
        self, request: Request, received: int, reply: Reply, plan: Plan | None, guarded: bool
    ) -> bytes:
        """The bytes that may leave. Raises UserError if the budget lets none.

        A `guarded` reply is made of sums. Under noise, what it holds must not depend on any count.
        """
        reply = reply if guarded else self._without_withheld(reply, plan)
        if isinstance(request, protocol.Offer | protocol.Collect):
            assert isinstance(reply, protocol.Uploads)
            reply, round = _within(reply, request.room), request.round
        else:
            round = None
        packed, budget = reply.pack(), self._budget
        if len(packed) > limits.MESSAGE_BYTES:
            raise UserError(f"A reply was held back: {limits.TOO_LARGE_A_MESSAGE}")
        if budget.up is not None and self._log.spent()[0] + len(packed) > budget.up:
            raise UserError(f"A reply was held back: it would pass budget-up={budget.up}.")
        limit = None if round is None else budget.round_up
        if limit is not None and self._log.sent_in(round) + len(packed) > limit:
            raise UserError(f"A reply was held back by round-budget-up={limit}.")
        if self._keeps:
            self._log.keep(reply, packed)
        self._log.record(request, received, reply, packed, round)
        return packed

    def _without_withheld(self, reply: Reply, plan: Plan | None) -> Reply:
        if isinstance(reply, protocol.Greeting) and reply.description:
            return reply.but(description=self._without_withheld(reply.description, plan))
        allowed = self.described.shareable
        if isinstance(reply, protocol.Scores) and not self.shares_everything():
            reply = reply.but(trials=None)  # they are of the site's whole model
        if isinstance(reply, protocol.Signatures):
            reply = reply.but(
                scatters={m: s for m, s in reply.scatters.items() if self._hides(m, s)}
            )
        if plan and isinstance(reply, protocol.Uploads):
            allowed = set() if plan.upload == "never" else self.training.shareable
            if plan.joint and allowed:  # it has read nothing that is withheld
                return reply
        entries = {
            field: {name: value for name, value in getattr(reply, field).items() if name in allowed}
            for field in reply.by_modality
        }
        return reply.but(**entries)

    def _hides(self, modality: str, scatter: protocol.Factor) -> bool:
        samples = len(self.training.summarised.get(modality, ()))
        return samples > 0 and len(scatter.steps) <= most_directions(samples, self._fewest)


def _stir(rows: Array) -> Array:
    """Other rows with the same mean and covariance, by a rotation that is seeded by the rows."""
    mean = rows.mean(axis=0, dtype="f8")
    _, lengths, directions = np.linalg.svd(rows - mean, full_matrices=False)
    rank = min(len(rows) - 1, len(lengths))
    draws = generator(0, hashlib.sha256(rows.tobytes()).hexdigest()).normal(size=(len(rows), rank))
    return mean + np.linalg.qr(draws - draws.mean(axis=0))[0] * lengths[:rank] @ directions[:rank]


def _within(reply: protocol.Uploads, room: int) -> protocol.Uploads:
    """Without each update whose arrays do not fit into `room` bytes, and arrays with no update."""
    updates, arrays = dict(reply.updates), {}
    for part in sorted(set(reply.arrays) & set(updates)):
        size = len(protocol.Uploads(arrays={part: reply.arrays[part]}).pack())
        if size <= room:
            arrays[part], room = reply.arrays[part], room - size
        else:
            del updates[part]
    return reply.but(updates=updates, arrays=arrays)


def eligible(targets: Array, rows: Array, fewest: int) -> Array:
    """The rows whose classes all have `fewest` samples among the rows returned.

    Means over all samples would give a small class away: the total, less the large classes. For
    the same reason, the samples that lack a label, or all labels, count as a class too.
    """
    classes = _classes(targets)
    while True:
        small = classes[rows].sum(axis=0) < fewest
        kept = rows[~classes[rows][:, small].any(axis=1)]
        if len(kept) == len(rows):
            return rows
        rows = kept


def with_categories_of(column: Column, fewest: float) -> Column:
    """A table with only the categories that this many of its samples have."""
    rare = {
        at
        for at, name in enumerate(column.channels if column.kind == "table" else ())
        if tables.category_of(name) and np.count_nonzero(column.values[:, at] == 1) < fewest
    }
    kept = [at for at in range(len(column.channels)) if at not in rare]
    return (
        Column("table", column.values[:, kept], [column.channels[at] for at in kept])
        if rare
        else column
    )


def too_rare(column: Column, targets: Array, fewest: int) -> Array:
    """(samples, channels): the values that a mean over a class, or over all, would give away.

    Those are a channel's values in any such set of samples in which some lack it and fewer than
    `fewest` have it.
    """
    known = column.known
    if known[column.present].all():
        return np.zeros_like(known)
    summarised = np.zeros(len(known), bool)
    summarised[eligible(targets, np.flatnonzero(column.present), fewest)] = True
    classes = sparse.csr_array(np.c_[_classes(targets), column.present])
    sets = sparse.hstack([classes * rows[:, None] for rows in (column.present, summarised)], "csr")
    sets = sets.astype("i4")
    rare = sets.T @ known < np.minimum(fewest, sets.sum(axis=0))[:, None]
    return known & (sets @ rare > 0)


def _classes(targets: Array) -> Array:
    if (targets.sum(axis=1) == 1).all():
        return targets
    return np.c_[targets, ~targets, ~targets.any(axis=1)]
