"""A standing federation's members, frames and totals, and every change to them."""

import secrets
from collections.abc import Iterable
from pathlib import Path

from fedsift import limits
from fedsift.common import files
from fedsift.config.settings import listed
from fedsift.errors import UserError
from fedsift.protocol.transport import Erased, Roll
from fedsift.schema import agreement, codings
from fedsift.storage.standing import Archive, Deposit, Erasure, Frame, StandingMember, StandingState
from fedsift.values import Profile, Schema, Terms, Total
from strategies.aggregation import add, aggregator_for
from strategies.federation import frames
from strategies.federation.founding import check_classes_listed, check_unchanged
from strategies.federation.tally import Tally, renumbered
from strategies.hooks import Hooks
from strategies.method import method_of
from strategies.statistic import Totals

SMALL = 32
"""Up to this many members, frames and groups are reviewed at every change. Beyond, after every
(members / SMALL)^1.5 changes, so that a review's cost per visit hardly grows."""


def standing_terms(strategy: Hooks) -> Terms:
    """The strategy's terms for visits. Raises UserError if it cannot have any."""
    terms = strategy.run_terms(standing=True)
    check_classes_listed(terms)
    return terms


class StandingFederation:
    def __init__(self, strategy: Hooks, out: Path) -> None:
        """Open the federation in `out`, or found one. The caller holds the folder's lock."""
        terms = standing_terms(strategy)
        self.strategy, self.settings, self.out = strategy, strategy.settings, out
        self.archive = Archive(out)
        self.state = self.archive.state() or self._first_state(terms)
        check_unchanged(self.state.config, strategy.config(), out)
        self.terms = terms.but(reading=terms.reading.but(rules=self.state.rules))
        self.method = method_of(self.terms)
        self.aggregator = aggregator_for(terms.privacy)

        self.members: dict[str, StandingMember] = {}
        self.classes: list[str] = []
        self.tallies: dict[str, Tally] = {}
        self.doubts: dict[str, str] = {}
        """The members whose labels disagreed with the others' at the last review, with a note."""
        self.reviews = 0
        self._changes = 0
        self.reread()

    def _first_state(self, terms: Terms) -> StandingState:
        for name in ("checkpoint", "summary.json", "comparison.json"):
            if (self.out / name).exists():
                raise UserError(f"{self.out} holds an ordinary run. Choose another --out.")
        state = StandingState(
            run=secrets.token_hex(8),
            config=self.strategy.config(),
            rules=terms.reading.rules,
            multi_label=self.settings.multi_label,
        )
        self.archive.save_state(state)
        return state

    # ---- What it holds ----

    def frames_in_use(self, modalities: Iterable[str]) -> dict[str, Frame]:
        return {name: self.state.frames[name][0] for name in modalities}

    def schema(self, chosen: dict[str, Frame] | None = None) -> Schema:
        """The schema in these frames; by default, in all that are in use."""
        chosen = self.frames_in_use(self.state.frames) if chosen is None else chosen
        return frames.schema_of(chosen, self.classes, self.state.multi_label)

    def hyperparameters(self) -> dict[str, float]:
        trials = [
            member.trials
            for name, member in sorted(self.members.items())
            if name not in self.doubts
        ]
        return self.method.tune([numbers for numbers in trials if numbers is not None])

    def totals(self, count: int | None = None, schema: Schema | None = None) -> Totals:
        """The totals of the first `count` statistics, or of all, over the members' latest parts.

        A part that was computed for another schema counts again once its site has renewed it.
        """
        totals = self.method.totals(schema or self.schema(), limits.SITES, self.aggregator.noise)
        if not self.state.frames:  # no site has come yet
            return totals
        trusted = [member for name, member in self.members.items() if name not in self.doubts]
        for statistic in totals.statistics[:count]:
            basis = totals.basis_id()
            kept = (member.summand(statistic.name, basis) for member in trusted)
            vectors = [summand.vector for summand in kept if summand]
            vector = add(totals.query().format, vectors)
            totals.take(Total(vector=vector, sites=len(vectors), threshold=1))
        return totals

    def summed_schemas(self) -> list[Schema]:
        """The schema in use, and the one that is proposed, so that no total starts from nothing.

        Under noise a site would pay for both, so it waits.
        """
        latest = {name: versions[-1] for name, versions in self.state.frames.items()}
        is_revising = any(len(versions) > 1 for versions in self.state.frames.values())
        if is_revising and not self.terms.noised:
            return [self.schema(), self.schema(latest)]
        return [self.schema()]

    def awaited(self, modality: str) -> list[str]:
        """The sites with sums in the frame in use, and none yet in the next."""
        in_use, *proposals = self.state.frames[modality]
        if not proposals:
            return []
        return [
            name
            for name, member in self.members.items()
            if proposals[0].id not in member.deposits
            and in_use.id in member.deposits
            and member.deposits[in_use.id].classes
        ]

    def lacking(self, name: str) -> dict[str, Frame]:
        """For each modality, the first frame in which the site's sums are missing or outdated."""
        member = self.members[name]
        lacking: dict[str, Frame] = {}
        for modality in member.profile.modalities:
            needed = self.state.frames[modality]
            if set(self.awaited(modality)) <= {name}:  # with its sums, a proposal takes over
                needed = needed[-1:]
            for frame in needed:
                deposit = member.deposits.get(frame.id)
                leaks = frame.shape.is_curved and not self.terms.noised  # so they are taken back
                if not deposit or deposit.edition != member.edition or (leaks and deposit.classes):
                    lacking.setdefault(modality, frame)
        return lacking

    def objection(self, site: Profile) -> str | None:
        """Why the site's data does not go with the others', if it does not."""
        others = [member.profile for name, member in self.members.items() if name != site.name]
        modalities = {name for other in others for name in other.modalities}
        shapes = {name: self.state.frames[name][-1].shape for name in modalities}
        classes = {label for other in others for label in other.classes}
        if site.multi_label and classes and not self.state.multi_label:
            return "it has several labels per sample and the others have one"
        try:
            agreement.build([site], self.method.framed)
        except UserError as error:
            return str(error).rstrip(".")
        conflicts = agreement.conflicts(
            {"(the others)": shapes, site.name: site.modalities},
            {"(the others)": classes, site.name: site.classes},
        )
        if not (conflicts or site.simulated_sites):
            accepted = listed(self.settings.accept)
            conflicts = codings.objections(
                {"(the others)": classes, site.name: site.classes}, accepted
            )
        return " ".join(conflicts[:3]).rstrip(".") or None

    def is_overdue(self) -> bool:
        """Whether a tainted frame has waited as long as it may."""
        return any(
            versions[0].tainted and frames.is_old(versions[-1])
            for versions in self.state.frames.values()
        )

    @property
    def erased(self) -> list[Erased]:
        return [(erasure.site, erasure.requested) for erasure in self.state.erasures]

    def to_erase(self, roll: Roll) -> list[Erased]:
        done = {(entry.site, entry.requested) for entry in self.state.erasures if entry.removed}
        return [erasure for erasure in roll.erasures if erasure not in done]

    # ---- Changes ----

    def note(self, name: str, **changes: object) -> None:
        """Change anything of a member but its profile and its deposits."""
        self._save(self.archive.member(name).but(**changes))

    def refuse(self, name: str, cause: str | None) -> None:
        """Note why a site's last visit was refused, or that it was not."""
        if self.state.refused.get(name) == cause:
            return
        if cause:
            self.state.refused[name] = cause
        else:
            del self.state.refused[name]
        self.archive.save_state(self.state)

    def describe(self, site: Profile, edition: str) -> None:
        """Take a site's new profile. Its earlier sums stand until new ones have come."""
        before = StandingMember(profile=site, edition=edition)
        if site.name in self.members:
            before = self.archive.member(site.name)
        member = before.but(profile=site, edition=edition, scores=None, closed="")
        if site.multi_label and not self.state.multi_label:  # it alone has classes
            self.state.multi_label = True
            self.archive.save_state(self.state)
            member.deposits = {}
        self._save(member)

        has_dropped = (
            before.profile.modalities.keys() - site.modalities.keys()
            or set(site.private) - set(before.profile.private)
            or before.deposits.keys() - member.deposits.keys()
        )
        if has_dropped or self._brings_news(site) or self._is_review_due():
            self.review()

    def deposit(self, name: str, deposits: dict[str, Deposit]) -> None:
        """Take a site's contributions, by frame. One that has been given up is passed over."""
        member = self.archive.member(name)
        known = {frame.id for versions in self.state.frames.values() for frame in versions}
        current = {frame: deposit for frame, deposit in deposits.items() if frame in known}
        self._save(member.but(deposits=member.deposits | current))
        self._changes += 1
        if self._is_review_due() or any(map(self._is_ripe, member.profile.modalities)):
            self.review()
            return
        for modality, frame in self.frames_in_use(member.profile.modalities).items():
            if frame.id in deposits:
                if earlier := member.deposits.get(frame.id):
                    self.tallies[modality].remove(name, earlier)
                self.tallies[modality].add(name, deposits[frame.id])

    def erase(self, name: str, requested: str, roll: Roll) -> None:
        """Take out all that a site has sent. A crash on the way is mended by doing it again.

        That it has no file here proves nothing: the file may have been lost.
        """
        state = self.state
        begun = [e for e in state.erasures if (e.site, e.requested) == (name, requested)]
        erasure = begun[0] if begun else Erasure(site=name, requested=requested)
        if not begun:
            state.erasures.append(erasure)
        for versions in state.frames.values():
            versions[:] = [frame.but(tainted=True) for frame in versions]
        state.epoch = 1 + max(
            [state.epoch, *(member.epoch or 0 for member in self.members.values())]
        )
        erasure.epochs = [state.epoch]
        erasure.holders = sorted(roll.sites | roll.revoked - dict(roll.erasures).keys())
        state.refused = {}  # their causes quote the federation's names
        self.archive.save_state(state)

        self.archive.delete_member(name)
        self.members.pop(name, None)
        for other in self.members:  # these were found with its sums
            self.note(other, trials=None, scores=None, scored_classes=[], enrolled="", closed="")
        erasure.removed = files.now()
        self.review()

    def reread(self) -> None:
        """Begin again from the files, without the members whose file is lost."""
        self.members = {member.profile.name: member.outline() for member in self.archive.members()}
        self.review()

    def review(self) -> None:
        """Revise the frames, group the sites, and add everything up anew from the files."""
        stored = self.archive.state()
        self._revise_frames()
        self._complete_erasures()
        if stored is None or stored.pack() != self.state.pack():
            self.archive.save_state(self.state)

        members = {name: self._tidied(name) for name in sorted(self.members)}
        self.classes = self._classes()
        schema, earlier = self.schema(), self.tallies
        in_use = self.frames_in_use(self.state.frames)
        contributions = {
            name: {
                modality: renumbered(member.deposits[frame.id], self.classes)
                for modality, frame in in_use.items()
                if frame.id in member.deposits
            }
            for name, member in members.items()
        }
        doubts = self.method.doubts(contributions, schema)
        if self.reviews and doubts.keys() - self.doubts.keys():
            for name in members:  # these were found with the wrong labels in the sums
                self.note(name, trials=None, enrolled="")
        self.doubts = doubts
        self.tallies = {}
        for modality, frame in in_use.items():
            deposits = {
                name: member.deposits[frame.id]
                for name, member in members.items()
                if frame.id in member.deposits
            }
            editions = {name: deposit.edition for name, deposit in deposits.items()}
            basis = self.classes, frame.id, editions, sorted(self.doubts)
            tally = earlier.get(modality)
            if tally is None or tally.basis != basis:
                tally = Tally(self.strategy, self.method, schema, modality, deposits, self.doubts)
                tally.basis = basis
            self.tallies[modality] = tally
        self.reviews += 1
        self._changes = 0

    def _revise_frames(self) -> None:
        state = self.state
        profiles = [member.profile for _, member in sorted(self.members.items())]
        wanted = frames.ideal(profiles, self.method.framed) if profiles else {}
        state.frames = {
            name: frames.revised(state.frames.get(name, []), frame, self.terms.noised)
            for name, frame in wanted.items()
        }
        for name, versions in state.frames.items():
            if self._is_ripe(name):
                del versions[0]
            elif versions[0].tainted:
                versions[0] = frames.anonymised(versions[0], wanted[name].shape)

    def _complete_erasures(self) -> None:
        """Once no frame in use is tainted, note that for the erasures that waited for it."""
        state = self.state
        if any(versions[0].tainted for versions in state.frames.values()):
            return
        for erasure in state.erasures:
            if erasure.removed and not erasure.rescaled:
                erasure.rescaled = files.now()
                state.epoch += 1
                erasure.epochs.append(state.epoch)

    def _tidied(self, name: str) -> StandingMember:
        """The member without sums in frames that are gone, or that it no longer offers."""
        member = self.archive.member(name)
        kept = {}
        for modality in member.profile.modalities:
            for frame in self.state.frames[modality]:
                deposit = member.deposits.get(frame.id)
                is_private = modality in member.profile.private
                if deposit and (deposit.edition == member.edition or not is_private):
                    kept[frame.id] = deposit
        if len(kept) < len(member.deposits):
            member.deposits = kept
            self._save(member)
        return member

    def _brings_news(self, site: Profile) -> bool:
        """Whether the site has a modality, a channel or a shape that the latest frames lack."""
        for name, shape in site.modalities.items():
            if name not in self.state.frames:
                return True
            known = self.state.frames[name][-1].shape
            if not set(shape.channels) <= set(known.channels) or agreement.mismatch(shape, known):
                return True
        return False

    def _is_ripe(self, modality: str) -> bool:
        versions = self.state.frames[modality]
        if len(versions) < 2:
            return False
        in_use, proposal = versions
        awaited = [self.members[name].deposits[in_use.id] for name in self.awaited(modality)]
        deposits = (member.deposits.get(proposal.id) for member in self.members.values())
        covered = [deposit for deposit in deposits if deposit and deposit.classes]
        if in_use.shape.is_curved:  # each visitor leaves it, so the fuller of the two serves
            return len(covered) >= len(awaited)
        lost_classes = _classes_in(awaited) - _classes_in(covered)
        return frames.is_ripe(versions, len(covered), len(awaited), bool(lost_classes))

    def _is_review_due(self) -> bool:
        count = len(self.members)
        is_due = count <= SMALL or self._changes >= (count / SMALL) ** 1.5
        return is_due or self._classes() != self.classes

    def _classes(self) -> list[str]:
        classes: set[str] = set()
        for member in self.members.values():
            classes.update(member.profile.classes, _classes_in(member.deposits.values()))
        return sorted(classes)

    def _save(self, member: StandingMember) -> None:
        self.archive.save_member(member)
        self.members[member.profile.name] = member.outline()


def _classes_in(deposits: Iterable[Deposit]) -> set[str]:
    return {label for deposit in deposits for label in deposit.classes}
