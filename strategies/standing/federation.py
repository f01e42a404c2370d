"""A standing federation's members, frames and totals, and every change to them."""

import secrets
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from fedsift import protocol
from fedsift.common import files
from fedsift.common.seeds import generator
from fedsift.config.policy import privacy_of
from fedsift.data.federation import reading_of
from fedsift.errors import UserError
from fedsift.protocol import Description, Signature
from fedsift.protocol.transport import Roll
from fedsift.schema import agreement
from fedsift.values import Moments, Schema
from strategies.base import Strategy
from strategies.loop.hooks import Cohort
from strategies.loop.run import check_unchanged
from strategies.maths.grouping import Grouping
from strategies.sift import Sift, trials
from strategies.sift.summed.run import CLASSES_NEEDED
from strategies.standing import frames
from strategies.standing.archive import Archive, Charter, Contribution, Erasure, Frame, Member
from strategies.standing.tally import Tally

SMALL = 32
"""Up to this many members, frames and groups are reviewed at every change. Beyond, after every
(members / SMALL)^1.5 changes, so that a review's cost per visit hardly grows."""


def check_fits(strategy: Strategy) -> None:
    plan = strategy.final_plan()
    if not isinstance(strategy, Sift) or plan.signature != "sums":
        raise UserError(
            f"'{strategy.name}', as it is set, learns in rounds, which need many sites online"
            " together. A standing federation has none. Use sift with its own fusion, or leave"
            " --standing out."
        )
    if strategy.settings.secure_sum:
        raise UserError(
            "A secure sum needs its sites online together, and cannot replace or erase one site's"
            " part. Leave --standing out, or use epsilon alone."
        )
    if strategy.settings.epsilon != "none" and not strategy.settings.classes:
        raise UserError(CLASSES_NEEDED)
    if not strategy.only_sums(plan):
        raise UserError(
            "A standing federation has no rounds, so it can train no encoder. Set rounds=0 and"
            " encoder=auto, or leave --standing out."
        )


class Federation:
    def __init__(self, strategy: Strategy, out: Path) -> None:
        """Opens or founds it. The caller holds the folder's lock."""
        check_fits(strategy)
        self.strategy, self.settings, self.plan = strategy, strategy.settings, strategy.final_plan()
        self.out, self.archive = out, Archive(out)
        self.charter = self.archive.charter() or self._found()
        check_unchanged(self.charter.config, strategy.config(), out)
        self.reading = reading_of(self.settings, self.charter.rules)
        self.privacy = privacy_of(self.settings)
        self.members = {m.description.name: m.outline() for m in self.archive.members()}
        self.classes: list[str] = []
        self.tallies: dict[str, Tally] = {}
        self.reviews = self._changes = 0
        self.review()

    def _found(self) -> Charter:
        if any(
            (self.out / name).exists() for name in ("checkpoint", "summary.json", "comparison.json")
        ):
            raise UserError(f"{self.out} holds an ordinary run. Choose another --out.")
        charter = Charter(
            run=secrets.token_hex(8),
            config=self.strategy.config(),
            rules=protocol.RULES,
            multi_label=self.settings.multi_label,
        )
        self.archive.save(charter)
        return charter

    # ---- What it holds ----

    def frames(self, modalities: Iterable[str]) -> dict[str, Frame]:
        """Those in use."""
        return {name: self.charter.frames[name][0] for name in modalities}

    def schema(self, held: dict[str, Frame]) -> Schema:
        return frames.schema_of(held, self.classes, self.charter.multi_label)

    def advice(self) -> dict[str, float]:
        reports = [m.trials for _, m in sorted(self.members.items()) if m.trials is not None]
        return trials.after_rehearsal(reports)[0]._asdict()

    def awaited(self, modality: str) -> list[str]:
        """The sites with sums in the frame in use, and none yet in the next."""
        now, *proposal = self.charter.frames[modality]
        return [
            name
            for name, member in (self.members.items() if proposal else ())
            if proposal[0].id not in member.contributions
            and (sent := member.contributions.get(now.id))
            and sent.classes
        ]

    def lacking(self, name: str) -> dict[str, Frame]:
        """For each modality, a frame in which the site's sums are missing or out of date."""
        member, found = self.members[name], {}
        for modality in member.description.modalities:
            held = self.charter.frames[modality]
            last = len(held) > 1 and set(self.awaited(modality)) <= {name}
            for frame in held[last:][::-1]:
                sent = member.contributions.get(frame.id)
                if not sent or sent.edition != member.edition:
                    found[modality] = frame
        return found

    def objection(self, site: Description) -> str | None:
        """Why the site's data does not go with the others', if it does not."""
        others = [m.description for name, m in self.members.items() if name != site.name]
        held = {name for each in others for name in each.modalities}
        shapes = {name: self.charter.frames[name][-1].shape for name in held}
        classes = {label for each in others for label in each.classes}
        if site.multi_label and classes and not self.charter.multi_label:
            return "it has several labels per sample and the others have one"
        try:
            agreement.build([site], self.plan)
        except UserError as error:
            return str(error).rstrip(".")
        theirs, own = "(the others)", site.name
        found = agreement.conflicts(
            {theirs: shapes, own: site.modalities}, {theirs: classes, own: site.classes}
        )
        return " ".join(found[:3]).rstrip(".") or None

    def is_overdue(self) -> bool:
        """Whether a tainted frame has waited as long as it may."""
        return any(
            held[0].tainted and frames.is_old(held[-1]) for held in self.charter.frames.values()
        )

    def to_erase(self, roll: Roll) -> list[tuple[str, str]]:
        done = {(each.site, each.requested) for each in self.charter.erasures if each.removed}
        return [each for each in roll.erasures if each not in done]

    # ---- Changes ----

    def note(self, name: str, **changes: object) -> None:
        """Of anything but a member's description and sums."""
        self._save(self.archive.member(name).but(**changes))

    def refuse(self, name: str, cause: str | None) -> None:
        if self.charter.refused.get(name) != cause:
            refused = self.charter.refused | {name: cause}
            self.charter.refused = {site: why for site, why in refused.items() if why}
            self.archive.save(self.charter)

    def describe(self, site: Description, edition: str) -> None:
        """Its earlier sums stand until new ones have come."""
        before = self.archive.member(site.name) if site.name in self.members else None
        member = (before or Member(description=site, edition=edition)).but(
            description=site, edition=edition, scores=None, finished=""
        )
        if site.multi_label and not self.charter.multi_label:  # it alone has classes
            self.charter.multi_label, member = True, member.but(contributions={})
            self.archive.save(self.charter)
        self._save(member)
        shapes = {name: held[-1].shape for name, held in self.charter.frames.items()}
        novel = any(
            name not in shapes
            or not set(shape.channels) <= set(shapes[name].channels)
            or agreement.mismatch(shape, shapes[name])
            for name, shape in site.modalities.items()
        )
        dropped = before and (
            set(before.description.modalities) - set(site.modalities)
            or set(site.private) - set(before.description.private)
            or before.contributions.keys() - member.contributions.keys()
        )
        if novel or dropped or self._is_due():
            self.review()

    def contribute(self, name: str, sent: dict[str, Contribution]) -> None:
        """`sent` is by frame. One that has been given up meanwhile is passed over."""
        member, old = self.archive.member(name), self.charter.frames
        known = {frame.id for held in old.values() for frame in held}
        self._save(
            member.but(
                contributions=member.contributions | {k: v for k, v in sent.items() if k in known}
            )
        )
        self._changes += 1
        if self._is_due() or any(self._is_ripe(m) for m in member.description.modalities):
            self.review()
            return
        for modality, frame in self.frames(member.description.modalities).items():
            if frame.id in sent:
                if earlier := member.contributions.get(frame.id):
                    self.tallies[modality].remove(name, earlier)
                self.tallies[modality].add(name, sent[frame.id])

    def erase(self, name: str, requested: str) -> None:
        """Every step can be done again, so a crash on the way is mended at the next start."""
        charter = self.charter
        if not any((each.site, each.requested) == (name, requested) for each in charter.erasures):
            charter.erasures.append(Erasure(site=name, requested=requested))
        erasure = next(e for e in charter.erasures if (e.site, e.requested) == (name, requested))
        if name in self.members:
            charter.frames = {
                m: [f.but(tainted=True) for f in held] for m, held in charter.frames.items()
            }
            charter.epoch += 1
            erasure.epochs = [charter.epoch]
        charter.refused = {}  # their causes quote the federation's names
        self.archive.save(charter)
        self.archive.delete(name)
        self.members.pop(name, None)
        for other in self.members if erasure.epochs else ():  # these were found with its sums
            self.note(other, trials=None, scores=None, scored_classes=[], refitted="", finished="")
        erasure.epochs = erasure.epochs or [0]
        erasure.removed = files.now()
        self.review()

    def review(self) -> None:
        """Revise the frames, group the sites, and add everything up anew from the files."""
        charter, before = self.charter, self.archive.charter()
        sites = [member.description for _, member in sorted(self.members.items())]
        wanted = frames.ideal(sites, self.plan) if sites else {}
        charter.frames = {
            m: frames.revised(charter.frames.get(m, []), f, bool(self.privacy))
            for m, f in wanted.items()
        }
        for modality, held in charter.frames.items():
            if self._is_ripe(modality):
                del held[0]
            elif held[0].tainted:
                held[0] = frames.anonymised(held[0], wanted[modality].shape)
        if not any(held[0].tainted for held in charter.frames.values()):
            for erasure in (
                each for each in charter.erasures if each.removed and not each.rescaled
            ):
                charter.epoch += bool(erasure.epochs[0])
                erasure.rescaled = files.now()
                erasure.epochs.append(erasure.epochs[0] and charter.epoch)
        if before is None or before.pack() != charter.pack():
            self.archive.save(charter)
        members = [self._tidied(name) for name in sorted(self.members)]
        self.classes, earlier, self.tallies = self._classes(), self.tallies, {}
        common = self.schema(self.frames(charter.frames))
        for modality, (frame, *_) in charter.frames.items():
            sent = {
                m.description.name: m.contributions[frame.id]
                for m in members
                if frame.id in m.contributions
            }
            basis = self.classes, frame.id, {site: each.edition for site, each in sent.items()}
            if modality in earlier and earlier[modality].basis == basis:
                self.tallies[modality] = earlier[modality]
            else:
                self.tallies[modality] = Tally(common, sent, partial(self._group, modality))
                self.tallies[modality].basis = basis
        self.reviews, self._changes = self.reviews + 1, 0

    def _tidied(self, name: str) -> Member:
        """Without sums in frames that are gone, or of modalities that it no longer offers."""
        member = self.archive.member(name)
        site, held = member.description, self.charter.frames
        current = {frame.id: m for m in site.modalities for frame in held[m]}
        kept = {
            at: sent
            for at, sent in member.contributions.items()
            if at in current and (current[at] not in site.private or sent.edition == member.edition)
        }
        if len(kept) < len(member.contributions):
            self._save(member := member.but(contributions=kept))
        return member

    def _group(
        self, modality: str, sites: list[str], signatures: list[Signature], scale: Moments
    ) -> Grouping:
        rng = generator(self.settings.seed, "group", modality)
        return self.strategy.group(
            Cohort(modality, sites, signatures, scale, len(self.classes), rng)
        )

    def _is_ripe(self, modality: str) -> bool:
        if len(held := self.charter.frames[modality]) < 2:
            return False
        awaited = [self.members[name].contributions[held[0].id] for name in self.awaited(modality)]
        sent = [each for m in self.members.values() if (each := m.contributions.get(held[1].id))]
        had, has = ({label for each in some for label in each.classes} for some in (awaited, sent))
        return frames.is_ripe(
            held, sum(bool(each.classes) for each in sent), len(awaited), bool(had - has)
        )

    def _is_due(self) -> bool:
        due = len(self.members) <= SMALL or self._changes >= (len(self.members) / SMALL) ** 1.5
        return due or self._classes() != self.classes

    def _classes(self) -> list[str]:
        found: set[str] = set()
        for member in self.members.values():
            found.update(
                member.description.classes, *(c.classes for c in member.contributions.values())
            )
        return sorted(found)

    def _save(self, member: Member) -> None:
        self.archive.save(member)
        self.members[member.description.name] = member.outline()
