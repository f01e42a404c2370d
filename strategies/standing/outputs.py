"""The summary, the report, the shared model and the receipts, kept current."""

import math
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from fedsift.common import files, words
from fedsift.common.records import Array
from fedsift.protocol import FinalScores
from fedsift.protocol.transport import Roll
from fedsift.report import write_report
from fedsift.values import Schema
from strategies.loop import results
from strategies.loop.link import left_out
from strategies.loop.notes import notes
from strategies.sift.adapting import blank_model, from_sums
from strategies.sift.summed.summary import spent
from strategies.standing.archive import Erasure, Member
from strategies.standing.federation import SMALL, Federation

_REVOKED = "it is revoked, and its sums stay until it is erased or the frame is next replaced"


class Outputs:
    def __init__(self, federation: Federation, roll: Roll) -> None:
        self._federation, self.roll, self.stale = federation, roll, True
        self._due, self._reviews = -math.inf, 0
        self._modelled: object = None
        self._receipts: dict[str, dict[str, Any]] = {}
        self._notes: dict[str, tuple[str, list[str]]] = {}

    def refresh(self) -> None:
        """A large federation spends at most a tenth of its time on this."""
        if self.stale and (began := time.monotonic()) > self._due:
            self.write()
            if len(self._federation.members) > SMALL:
                self._due = began + 10 * (time.monotonic() - began)

    def write(self) -> None:
        federation, out = self._federation, self._federation.out
        schema = federation.schema(federation.frames(federation.charter.frames))
        if self._reviews != federation.reviews:
            self._reviews, self._notes = federation.reviews, {}
            groupings = {
                m: (t.signed, t.grouping) for m, t in federation.tallies.items() if t.signed
            }
            name = federation.strategy.name
            results.save_groupings(out, name, len(federation.members), groupings)
        self._save_model(schema)
        files.write_json(out / "summary.json", self._summary(schema))
        write_report(out)
        for erasure in {each.site: each for each in federation.charter.erasures}.values():
            if erasure.removed and (receipt := self._receipt(erasure)) != self._receipts.get(
                erasure.site
            ):
                files.write_json(receipt_path(out, erasure.site), receipt)
                self._receipts[erasure.site] = receipt
        self.stale = False

    def _save_model(self, schema: Schema) -> None:
        federation, advice = self._federation, self._federation.advice()
        pools = {name: tally.pool for name, tally in federation.tallies.items()}
        made_of = schema.pack(), [tally.stamp for tally in federation.tallies.values()], advice
        if made_of == self._modelled:
            return
        if not any(pool.everyone for pool in pools.values()):
            shutil.rmtree(federation.out / "model", ignore_errors=True)
        else:
            plain = blank_model(schema, federation.plan, federation.reading, sorted(pools))
            about = words.shared_model(federation.strategy.name, len(federation.members))
            from_sums(plain, pools, advice).save(federation.out / "model", [about])
        self._modelled = made_of

    def _summary(self, schema: Schema) -> dict[str, Any]:
        federation, members = self._federation, dict(sorted(self._federation.members.items()))
        scored = results.scored(
            schema,
            {name: member.description for name, member in members.items()},
            {name: _aligned(m, m.scores, schema) for name, m in members.items() if m.scores},
            {name: member.traffic for name, member in members.items()},
        )
        for name, member in members.items():
            scored["sites"][name] |= {"visits": member.visits, "last_visit": member.last_visit}
            if self._notes.get(name, ("", []))[0] != member.edition:
                found = (
                    () if federation.privacy else notes(schema, federation.plan, member.description)
                )
                self._notes[name] = member.edition, list(found)
        if privacy := federation.privacy:
            for site in scored["sites"].values():
                site |= {"n_train": None, "n_test": None}
            most = max((member.rho for member in members.values()), default=0)
            scored["privacy"] = spent(privacy, most, (m.description for m in members.values()))
        revising = [m for m, held in federation.charter.frames.items() if len(held) > 1]
        return {
            "strategy": federation.strategy.name,
            "seed": federation.settings.seed,
            "rounds": 0,
            **scored,
            "groups": {name: tally.groups() for name, tally in federation.tallies.items()},
            "notes": [
                {"site": name, "note": note}
                for name in members
                for note in [*self._notes[name][1], *[_REVOKED] * (name in self.roll.revoked)]
            ],
            "left_out": left_out(self.roll, federation.charter.refused, members),
            "standing": {
                "time": files.now(),
                "visits": sum(member.visits for member in members.values()),
                "next_frame_awaits": {m: sorted(federation.awaited(m)) for m in revising},
            },
        }

    def _receipt(self, erasure: Erasure) -> dict[str, Any]:
        def behind(epoch: float) -> list[str]:
            members = self._federation.members.items()
            return sorted(name for name, m in members if m.epoch is not None and m.epoch < epoch)

        sums, scales = (behind(epoch) for epoch in [*erasure.epochs, math.inf, math.inf][:2])
        return {
            "site": erasure.site,
            "requested": erasure.requested,
            "sums_removed": erasure.removed,
            "scales_replaced": erasure.rescaled or None,
            "models_with_its_sums": sums,
            "models_with_old_scales": scales,
            "complete": bool(erasure.rescaled) and not scales,
        }


def receipt_path(out: Path, site: str) -> Path:
    return out / "erasures" / f"{files.folder_name(site)}.json"


def _aligned(member: Member, scores: FinalScores, schema: Schema) -> FinalScores:
    """Scores of an earlier visit, over today's classes."""
    if member.scored_classes == schema.classes:
        return scores
    known = {label: at for at, label in enumerate(member.scored_classes)}
    rows = np.array([known.get(label, -1) for label in schema.classes], int)

    def picked(counts: Array, axis: int = 0) -> Array:
        blank = np.zeros_like(counts.take([0], axis))
        return np.concatenate([counts, blank], axis).take(rows, axis)

    confusion = picked(scores.confusion)
    return scores.but(
        confusion=picked(confusion, 1) if confusion.ndim == 2 else confusion,
        histograms=picked(scores.histograms),
    )
