"""What a standing federation comes to, and keeping its outputs and receipts current."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedsift.common import files
from fedsift.common.records import Array
from fedsift.common.words import counted
from fedsift.models.inputs import no_inputs
from fedsift.models.model import Model, Origin
from fedsift.protocol.transport import Roll
from fedsift.values import FinalScores, Schema
from strategies.exchange.link import left_out
from strategies.federation import erasures, outputs
from strategies.federation.members import SMALL, StandingFederation
from strategies.parts import groups
from strategies.rounds.notes import notes, twins
from strategies.statistic import Totals

_REVOKED = "it is revoked, and its sums stay until it is erased or the frame is next replaced"
_SET_ASIDE = "its file was damaged and is in damaged/. It sends its sums again at its next visit"


class Publisher:
    """Writes only what has changed, and at a pace that leaves time for visits."""

    def __init__(self, federation: StandingFederation, roll: Roll) -> None:
        self._federation = federation
        self.roll = roll
        self.stale = True
        self._due = -math.inf
        self._reviews = 0
        self._model_basis: object = None
        self._receipts: dict[str, dict[str, Any]] = {}
        self._notes: dict[tuple[str, str], list[str]] = {}
        """By site and edition."""

    def refresh(self) -> None:
        """Write what is stale. A large federation spends at most a tenth of its time on this."""
        began = time.monotonic()
        if self.stale and began > self._due:
            self.write()
            if len(self._federation.members) > SMALL:
                self._due = began + 10 * (time.monotonic() - began)

    def write(self) -> None:
        federation, out = self._federation, self._federation.out
        if self._reviews != federation.reviews:
            self._reviews, self._notes = federation.reviews, {}
            groupings = {
                name: (tally.signed, tally.grouping)
                for name, tally in federation.tallies.items()
                if tally.signed
            }
            outputs.write_groups(out, federation.strategy.name, len(federation.members), groupings)

        totals = federation.totals()
        summary = outputs.summary_of(self._outcome(totals))
        hyperparameters = federation.hyperparameters() | totals.hyperparameters
        stamps = [tally.stamp for tally in federation.tallies.values()]
        basis = totals.layout.pack(), stamps, totals.taken, hyperparameters, summary.get("privacy")
        if basis != self._model_basis:
            outputs.write_model(out, self._shared_model(totals, hyperparameters), summary)
            self._model_basis = basis
        outputs.write_summary(out, summary)

        latest_erasures = {erasure.site: erasure for erasure in federation.state.erasures}
        for site, erasure in latest_erasures.items():
            receipt = erasures.receipt(erasure, federation.members, self.roll)
            if erasure.removed and receipt != self._receipts.get(site):
                files.write_json(erasures.receipt_path(out, site), receipt)
                self._receipts[site] = receipt
        self.stale = False

    def _shared_model(self, totals: Totals, hyperparameters: dict[str, float]) -> Model | None:
        federation = self._federation
        pools = {name: tally.pool for name, tally in federation.tallies.items()}
        if not any(pool.group_sizes for pool in pools.values()):
            return None
        nothing = no_inputs(totals.schema, federation.terms.reading, sorted(pools), {})
        origin = Origin(terms=federation.terms, hyperparameters=hyperparameters)
        return federation.method.shared_model(nothing, origin, pools, totals)

    def _outcome(self, totals: Totals) -> outputs.Outcome:
        federation, schema = self._federation, totals.layout
        members = dict(sorted(federation.members.items()))
        profiles = {name: member.profile for name, member in members.items()}
        revising = [name for name, frames in federation.state.frames.items() if len(frames) > 1]
        standing = {
            "time": files.now(),
            "visits": sum(member.visits for member in members.values()),
            "next_frame_awaits": {name: sorted(federation.awaited(name)) for name in revising},
        }
        return outputs.Outcome(
            strategy=federation.strategy.name,
            seed=federation.settings.seed,
            rounds=0,
            schema=schema,
            profiles=profiles,
            scores={
                name: _aligned(member.scores, member.scored_classes, schema.classes)
                for name, member in members.items()
                if member.scores
            },
            traffic={name: member.traffic for name, member in members.items()},
            groups={name: groups(tally.members) for name, tally in federation.tallies.items()},
            notes=[*self._total_notes(totals), *self._site_notes(schema), *twins(profiles)],
            left_out=self._left_out(),
            reported=totals.report(),
            terms=federation.terms,
            rho=max((member.rho for member in members.values()), default=0),
            site_details={
                name: {"visits": member.visits, "last_visit": member.last_visit}
                for name, member in members.items()
            },
            details={"standing": standing},
        )

    def _left_out(self) -> list[dict[str, str]]:
        federation = self._federation
        entries = left_out(self.roll, federation.state.refused, federation.members)
        for entry in entries:
            if entry["state"] == "awaited" and federation.archive.is_set_aside(entry["site"]):
                entry["cause"] = _SET_ASIDE
        return entries

    def _total_notes(self, totals: Totals) -> Iterator[tuple[str, str]]:
        federation = self._federation
        members = [
            member for site, member in federation.members.items() if site not in federation.doubts
        ]
        for name, total in totals.taken.items():
            outdated = sum(name in member.summands for member in members) - total.sites
            if outdated:
                sites = counted(outdated, "site")
                yield "(all)", f"the sum of {name} lacks {sites} that last came in an earlier frame"

    def _site_notes(self, schema: Schema) -> Iterator[tuple[str, str]]:
        for name, member in sorted(self._federation.members.items()):
            key = name, member.edition
            if key not in self._notes:
                self._notes[key] = list(notes(member.profile, schema, self._federation.method))
            for note in self._notes[key]:
                yield name, note
            if name in self._federation.doubts:
                yield name, self._federation.doubts[name]
            if name in self.roll.revoked:
                yield name, _REVOKED
        yield from sorted(self.roll.doubts.items())


def _aligned(scores: FinalScores, scored_classes: list[str], classes: list[str]) -> FinalScores:
    """Scores of an earlier visit, over today's classes."""
    if scored_classes == classes:
        return scores
    numbers = {label: number for number, label in enumerate(scored_classes)}
    rows = np.array([numbers.get(label, -1) for label in classes], int)

    def reordered(counts: Array, axis: int) -> Array:
        zeros = np.zeros_like(counts.take([0], axis))  # last, for the classes that are new
        return np.concatenate([counts, zeros], axis).take(rows, axis)

    confusion = reordered(scores.confusion, 0)
    if confusion.ndim == 2:
        confusion = reordered(confusion, 1)
    alone = None if scores.alone_histograms is None else reordered(scores.alone_histograms, 0)
    histograms = reordered(scores.histograms, 0)
    return scores.but(confusion=confusion, histograms=histograms, alone_histograms=alone, sums=None)
