"""A site's half of one secure sum, with every check that it makes on the coordinator.

Each step is answered once. The answer is kept, so that the same request gets the same bytes and
any other is refused: two answers could unmask the site, or let one total be taken from another.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from fedsift.common.records import Array, Record
from fedsift.config.policy import RefusalError
from fedsift.config.settings import listed
from fedsift.errors import UserError
from fedsift.privacy import masking
from fedsift.privacy.identity import Identity
from fedsift.protocol import (
    Advertise,
    Confirm,
    Confirmation,
    Keys,
    Reply,
    Reveal,
    SecureStep,
    Share,
    Shares,
    Summand,
    Unmask,
)
from fedsift.storage.site import Answered
from fedsift.values import Advert, Peer
from strategies.aggregation import base
from strategies.aggregation.base import Participant, Query

R = TypeVar("R", bound=Record)

TOO_FEW = "the sum has fewer sites than its owner allows"


def context_of(run: str, stage: int) -> bytes:
    """What sets one sum's keys apart from every other's."""
    return f"{run} {stage}".encode()


class Inbox(Record):
    """What a site's masked vector was made from."""

    envelopes: list[bytes]
    basis: bytes


class SiteHalf:
    def __init__(self, site: Participant, stage: int) -> None:
        """With no keys, as in a simulation, peers are taken on the coordinator's word."""
        if site.policy.peers and not site.keys:
            raise UserError("`peers` needs the site's key, which only `fedsift join` has.")
        self._site, self._store, self._stage = site, site.store, stage
        self._context = context_of(site.store.run, stage)
        trusted = listed(site.policy.peers.lower())
        self._identity = Identity(site.keys, trusted) if site.keys else None

    def answer(self, request: SecureStep) -> Reply:
        match request:
            case Advertise():
                return Keys(advert=self._once(request, Advert, self._advert))
            case Share():
                return self._once(request, Shares, lambda: self._shares(request))
            case Confirm():
                return self._once(request, Confirmation, lambda: self._confirmation(request))
        assert isinstance(request, Unmask)
        return self._reveal(request)

    def masked(self, query: Query, summand: base.Summand, envelopes: Sequence[bytes]) -> Array:
        """The site's vector under its masks, with the modalities that enough peers have."""

        def compute() -> Summand:
            cohort = self._asked(Share)
            sharers = {peer: cohort.peers[peer].advert for peer in self._opened(envelopes)}
            me = self._position(cohort)
            if len(sharers) < cohort.threshold or me not in sharers:
                raise self._too_few(len(sharers))
            contributors = masking.contributors(sharers)
            modalities = {name for name, sites in contributors.items() if me in sites}
            vector = self._seeds().masked(summand(modalities, cohort.threshold), me, sharers)
            return Summand(vector=query.format.pack(vector))

        inbox = Inbox(envelopes=list(envelopes), basis=query.basis)
        return query.format.unpack(self._once(inbox, Summand, compute).vector)

    def _advert(self) -> Advert:
        seeds = masking.Seeds.fresh(self._context)
        self._store.save(seeds, self._file(masking.Seeds))
        advert = seeds.advert(self._site.modalities, self._site.policy.min_sites)
        return advert.but(signature=self._sign(self._advert_statement(self._site.name, advert)))

    def _shares(self, request: Share) -> Shares:
        self._check_peers(request)
        adverts = [peer.advert for peer in request.peers]
        envelopes = self._seeds().envelopes(self._position(request), adverts, request.threshold)
        return Shares(envelopes=envelopes)

    def _confirmation(self, request: Confirm) -> Confirmation:
        cohort = self._asked(Share)
        survivors = set(request.survivors)
        envelopes = self._asked(Inbox).envelopes  # `masked` has opened each, or would have refused
        sharers = {peer for peer, envelope in enumerate(envelopes) if envelope}
        if not (survivors <= sharers and self._position(cohort) in survivors):
            raise UserError("The coordinator names sites in the sum that cannot be in it.")
        exposed = masking.exposed({peer: cohort.peers[peer].advert for peer in sharers}, survivors)
        if len(survivors) < cohort.threshold or exposed:
            raise self._too_few(len(survivors))
        return Confirmation(signature=self._sign(self._survivors_statement(request)))

    def _reveal(self, request: Unmask) -> Reveal:
        """The shares, once a threshold of peers has signed the same survivors as this site."""
        cohort, confirmed = self._asked(Share), self._asked(Confirm)
        statement = self._survivors_statement(confirmed)
        signers = [
            peer
            for peer, signature in dict(request.signatures).items()
            if peer in confirmed.survivors
            and self._has_signed(cohort.peers[peer], signature, statement)
        ]
        if len(signers) < cohort.threshold:
            raise UserError("Too few peers have signed the same list of sites, so this one stops.")
        shares = self._opened(self._asked(Inbox).envelopes)
        me = self._position(cohort)
        return Reveal(shares=self._seeds().revealed(me, shares, confirmed.survivors))

    def _check_peers(self, request: Share) -> None:
        peers = request.peers
        least_threshold = masking.threshold_of(len(peers), self._site.policy.min_sites)
        if not least_threshold <= request.threshold <= len(peers):
            raise self._too_few(min(len(peers), request.threshold))
        advertised = self._store.load(Answered, self._file(Advertise)).reply
        if [peer.advert.pack() for peer in peers if peer.name == self._site.name] != [advertised]:
            raise UserError("The coordinator has changed this site's keys for the sum.")

        marks: list[object] = []
        for peer in peers:
            marks += [peer.name, peer.advert.cipher_key, peer.advert.mask_key]
            if self._identity:
                marks.append(self._identity.vouched_for(peer.name, peer.credential))
            statement = self._advert_statement(peer.name, peer.advert)
            if not self._has_signed(peer, peer.advert.signature, statement):
                raise UserError(
                    f"The keys for this sum that stand under {peer.name!r} are not its."
                )
        if len(set(marks)) < len(marks):
            raise UserError("The coordinator lists one peer twice.")

    def _opened(self, envelopes: Sequence[bytes]) -> dict[int, bytes]:
        """The shares from each peer that sent any, by position."""
        cohort = self._asked(Share)
        adverts = [peer.advert for peer in cohort.peers]
        try:
            return self._seeds().opened(self._position(cohort), adverts, envelopes)
        except ValueError:
            raise UserError("The peers' shares for this sum have been tampered with.") from None

    def _advert_statement(self, name: str, advert: Advert) -> bytes:
        return b"advert %s %s%s" % (self._context, advert.but(signature=b"").pack(), name.encode())

    def _survivors_statement(self, request: Confirm) -> bytes:
        inbox = self._asked(Inbox)
        sharers = bytes(map(bool, inbox.envelopes))
        parts = self._asked(Share).pack(), sharers, inbox.basis, request.pack()
        return b"survivors " + b"".join(hashlib.sha256(part).digest() for part in parts)

    def _once(self, request: Record, kind: type[R], answer: Callable[[], R]) -> R:
        if earlier := self._store.find(Answered, self._file(type(request))):
            if earlier.request != request.pack():
                raise UserError("The coordinator asks for a step of a sum again, on other terms.")
            return kind.unpack(earlier.reply)
        reply = answer()
        answered = Answered(request=request.pack(), reply=reply.pack())
        self._store.save(answered, self._file(type(request)))
        return reply

    def _asked(self, kind: type[R]) -> R:
        """The request of this kind that the site has answered."""
        return kind.unpack(self._store.load(Answered, self._file(kind)).request)

    def _seeds(self) -> masking.Seeds:
        return self._store.load(masking.Seeds, self._file(masking.Seeds))

    def _file(self, kind: type[Record]) -> str:
        return f"sum-{self._stage}-{kind.__name__.lower()}"

    def _position(self, cohort: Share) -> int:
        return [peer.name for peer in cohort.peers].index(self._site.name)

    def _sign(self, statement: bytes) -> bytes:
        return self._identity.sign(statement) if self._identity else b""

    def _has_signed(self, peer: Peer, signature: bytes, statement: bytes) -> bool:
        if self._identity is None:
            return True
        return self._identity.has_signed(peer.credential, signature, statement)

    def _too_few(self, count: int) -> RefusalError:
        min_sites = self._site.policy.min_sites
        return RefusalError(TOO_FEW, f"It would be of {count}; min-sites={min_sites}.")
