"""A site's side of one secure sum, with every check that it makes on the coordinator.

Each step is answered once. The answer is kept, so that the same request gets the same bytes and
any other is refused: two answers could unmask the site, or let one total be taken from another.
"""

import hashlib
from collections.abc import Callable
from typing import TypeVar

from client_app.store import Store
from fedsift import protocol
from fedsift.common.records import Array, Record
from fedsift.config.policy import OwnerRefusesError
from fedsift.errors import UserError
from fedsift.privacy import masking
from fedsift.privacy.identity import Identity
from fedsift.privacy.vectors import Format

R = TypeVar("R", bound=protocol.Reply)
Q = TypeVar("Q", bound=Record)
TOO_FEW = "the sum has fewer sites than its owner allows"


class _Answered(Record):
    request: bytes
    reply: bytes


class _Inbox(Record):
    envelopes: list[bytes]
    basis: bytes
    """A hash of the terms and totals on which the site's vector was built."""


class Peering:
    def __init__(
        self, store: Store, run: str, stage: int, name: str, fewest: int, identity: Identity | None
    ) -> None:
        """With no `identity`, as in a simulation, peers are taken on the coordinator's word."""
        self._store, self._stage, self._context = store, stage, protocol.context_of(run, stage)
        self._name, self._fewest, self._identity = name, fewest, identity

    def advertise(self, request: protocol.Advertise, modalities: list[str]) -> protocol.Advert:
        def advert() -> protocol.Advert:
            self._store.save(seeds := masking.Seeds.fresh(self._context), self._key("seeds"))
            bare = seeds.advert(modalities, self._fewest)
            return bare.but(signature=self._sign(self._advertised(self._name, bare)))

        return self._once("Advertise", request, protocol.Advert, advert)

    def share(self, request: protocol.Share) -> protocol.Shares:
        def shares() -> protocol.Shares:
            self._check_peers(request)
            adverts = [peer.advert for peer in request.peers]
            envelopes = self._seeds().envelopes(self._me(request), adverts, request.threshold)
            return protocol.Shares(envelopes=envelopes)

        return self._once("Share", request, protocol.Shares, shares)

    def add(
        self,
        envelopes: list[bytes],
        basis: bytes,
        form: Format,
        vector: Callable[[set[str], int], Array],
    ) -> protocol.Summand:
        """`vector` is given the modalities that enough peers have, and the threshold."""

        def summand() -> protocol.Summand:
            cohort = self._asked(protocol.Share)
            sharers = {at: cohort.peers[at].advert for at in self._shares(envelopes)}
            if len(sharers) < cohort.threshold or self._me(cohort) not in sharers:
                raise self._too_few(len(sharers))
            adding = masking.contributors(sharers).items()
            own = vector({m for m, sites in adding if self._me(cohort) in sites}, cohort.threshold)
            masked = self._seeds().masked(own, self._me(cohort), sharers)
            return protocol.Summand(vector=form.pack(masked))

        return self._once(
            "_Inbox", _Inbox(envelopes=envelopes, basis=basis), protocol.Summand, summand
        )

    def confirm(self, request: protocol.Confirm) -> protocol.Confirmation:
        def confirmation() -> protocol.Confirmation:
            cohort, survivors = self._asked(protocol.Share), set(request.survivors)
            sharers = set(self._shares(self._asked(_Inbox).envelopes))
            if not (survivors <= sharers and self._me(cohort) in survivors):
                raise UserError("The coordinator names sites in the sum that cannot be in it.")
            exposed = masking.exposed({at: cohort.peers[at].advert for at in sharers}, survivors)
            if len(survivors) < cohort.threshold or exposed:
                raise self._too_few(len(survivors))
            return protocol.Confirmation(signature=self._sign(self._agreed(request)))

        return self._once("Confirm", request, protocol.Confirmation, confirmation)

    def unmask(self, request: protocol.Unmask) -> protocol.Reveal:
        """Only once a threshold of peers has signed the very survivors that this site was told."""
        cohort, confirmed = self._asked(protocol.Share), self._asked(protocol.Confirm)
        statement, identity = self._agreed(confirmed), self._identity
        signers = {
            at
            for at, signature in dict(request.signatures).items()
            if at in confirmed.survivors
            and (
                not identity
                or identity.has_signed(cohort.peers[at].credential, signature, statement)
            )
        }
        if len(signers) < cohort.threshold:
            raise UserError("Too few peers have signed the same list of sites, so this one stops.")
        shares = self._shares(self._asked(_Inbox).envelopes)
        return protocol.Reveal(shares=masking.revealed(shares, confirmed.survivors))

    def _check_peers(self, request: protocol.Share) -> None:
        peers, count = request.peers, len(request.peers)
        if not masking.threshold_of(count, self._fewest) <= request.threshold <= count:
            raise self._too_few(min(count, request.threshold))
        own = self._store.load(_Answered, self._key("Advertise")).reply
        if [peer.advert.pack() for peer in peers if peer.name == self._name] != [own]:
            raise UserError("The coordinator has changed this site's keys for the sum.")
        marks = [(peer.name, peer.advert.cipher_key, peer.advert.mask_key) for peer in peers]
        seen: list[object] = [mark for each in marks for mark in each]
        for peer in peers if self._identity else ():
            assert self._identity
            seen.append(self._identity.vouched_for(peer.name, peer.credential))
            statement = self._advertised(peer.name, peer.advert)
            if not self._identity.has_signed(peer.credential, peer.advert.signature, statement):
                raise UserError(
                    f"The keys for this sum that stand under {peer.name!r} are not its."
                )
        if len(set(seen)) < len(seen):
            raise UserError("The coordinator lists one peer twice.")

    def _shares(self, envelopes: list[bytes]) -> dict[int, bytes]:
        cohort = self._asked(protocol.Share)
        try:
            return self._seeds().opened(
                self._me(cohort), [p.advert for p in cohort.peers], envelopes
            )
        except ValueError:
            raise UserError("The peers' shares for this sum have been tampered with.") from None

    def _advertised(self, name: str, advert: protocol.Advert) -> bytes:
        return b"advert %s %s%s" % (self._context, advert.but(signature=b"").pack(), name.encode())

    def _agreed(self, request: protocol.Confirm) -> bytes:
        inbox = self._asked(_Inbox)
        sharers = bytes(map(bool, inbox.envelopes))
        parts = self._asked(protocol.Share).pack(), sharers, inbox.basis, request.pack()
        return b"survivors " + b"".join(hashlib.sha256(part).digest() for part in parts)

    def _once(self, step: str, request: Record, kind: type[R], answer: Callable[[], R]) -> R:
        if earlier := self._store.find(_Answered, self._key(step)):
            if earlier.request != request.pack():
                raise UserError("The coordinator asks for a step of a sum again, on other terms.")
            return kind.unpack(earlier.reply)
        reply = answer()
        self._store.save(_Answered(request=request.pack(), reply=reply.pack()), self._key(step))
        return reply

    def _asked(self, kind: type[Q]) -> Q:
        return kind.unpack(self._store.load(_Answered, self._key(kind.__name__)).request)

    def _seeds(self) -> masking.Seeds:
        return self._store.load(masking.Seeds, self._key("seeds"))

    def _me(self, cohort: protocol.Share) -> int:
        return [peer.name for peer in cohort.peers].index(self._name)

    def _sign(self, statement: bytes) -> bytes:
        return self._identity.sign(statement) if self._identity else b""

    def _key(self, step: str) -> str:
        return f"sum-{self._stage}-{step.strip('_').lower()}"

    def _too_few(self, count: int) -> OwnerRefusesError:
        return OwnerRefusesError(TOO_FEW, f"It would be of {count}; min-sites={self._fewest}.")
