"""The secure sum, and the coordinator's half of it. `fedsift.privacy.masking` has the maths.

The result of each exchange is saved before the next, so a resumed run asks the same again.
"""

from collections.abc import Mapping, Sequence

from fedsift import limits, protocol
from fedsift.common.records import Array
from fedsift.errors import RunError, UserError
from fedsift.privacy import masking
from fedsift.storage.checkpoint import OpenSum
from fedsift.values import Advert, Peer, Total
from strategies.aggregation.base import (
    Aggregator,
    Exchange,
    Participant,
    Query,
    Summand,
    TooFewError,
)
from strategies.aggregation.plain import add
from strategies.aggregation.secure_site import SiteHalf, context_of

_LARGEST_ADVERT = 2**16


class SecureSum(Aggregator):
    def send(
        self, site: Participant, query: Query, summand: Summand, inbox: Sequence[bytes]
    ) -> Array:
        return SiteHalf(site, query.stage).masked(query, summand, inbox)

    def answer(self, site: Participant, request: protocol.SecureStep) -> protocol.Reply:
        return SiteHalf(site, request.stage).answer(request)

    def check(self, min_sites: Mapping[str, int]) -> None:
        if not masking.willing(min_sites):
            raise UserError(
                f"A secure sum of {len(min_sites)} sites would hide too little: their owners ask"
                f" for {max(min_sites.values())}. Only sites with labels and enough epsilon left"
                " count."
            )
        if len(min_sites) > limits.SUMMED_SITES:
            raise UserError(
                f"A secure sum takes up to {limits.SUMMED_SITES} sites, since each pair shares a"
                f" mask; here are {len(min_sites)}. Split the federation, or use epsilon alone."
            )

    def total(self, exchange: Exchange, query: Query) -> tuple[Total, list[str]]:
        progress = exchange.progress
        if not progress.peers:
            _choose_peers(exchange, query)
            exchange.save()
        if not progress.envelopes:
            _collect_shares(exchange, query)
            exchange.save()
        if not progress.survivors:
            _add_masked(exchange, query)
            exchange.save()
        if not progress.signatures:
            _confirm_survivors(exchange, query)
            exchange.save()
        vector = query.format.pack(_unmasked(exchange, query))
        total = Total(vector=vector, sites=len(progress.survivors), threshold=progress.threshold)
        return total, progress.survivors


def _choose_peers(exchange: Exchange, query: Query) -> None:
    min_sites, progress = exchange.min_sites, exchange.progress
    requests = dict.fromkeys(min_sites, protocol.Advertise(run=exchange.run, stage=query.stage))
    needed = max(min(min_sites.values(), default=2), exchange.quorum)
    keys = exchange.ask(requests, protocol.Keys, _LARGEST_ADVERT, needed)

    names = masking.willing({name: min_sites[name] for name in keys})
    if not names:
        raise TooFewError("Too few sites are here for their `min-sites`. Add --resume later.")
    progress.threshold = masking.threshold_of(len(names), max(min_sites[name] for name in names))
    progress.peers = [
        Peer(name=name, advert=keys[name].advert, credential=exchange.credentials.get(name))
        for name in names
    ]


def _collect_shares(exchange: Exchange, query: Query) -> None:
    progress = exchange.progress
    count = len(progress.peers)
    request = protocol.Share(
        run=exchange.run, stage=query.stage, peers=progress.peers, threshold=progress.threshold
    )
    replies = exchange.ask(
        dict.fromkeys(_positions(progress), request),
        protocol.Shares,
        (masking.ENVELOPE + 2) * count,
        progress.threshold,
        lambda reply: [*map(len, reply.envelopes)] == [masking.ENVELOPE] * count,
    )
    progress.envelopes = {name: reply.envelopes for name, reply in replies.items()}


def _add_masked(exchange: Exchange, query: Query) -> None:
    progress = exchange.progress
    positions, envelopes = _positions(progress), progress.envelopes
    inboxes = {
        site: [envelopes[peer][positions[site]] if peer in envelopes else b"" for peer in positions]
        for site in envelopes
    }
    vectors = exchange.summands(inboxes, progress.threshold)

    # Sites would refuse to confirm such a sum, and then could not be asked again.
    sharers = _sharers(progress)
    exposed = masking.exposed(sharers, [positions[site] for site in vectors])
    for position, modality in exposed.items():
        raise TooFewError(
            f"Fewer than {sharers[position].fewest} sites with {modality!r} are left in the sum."
            " When the others are back, add --resume."
        )
    progress.masked = add(query.format, vectors.values())
    progress.survivors = list(vectors)


def _confirm_survivors(exchange: Exchange, query: Query) -> None:
    progress = exchange.progress
    positions = _positions(progress)
    survivors = [positions[name] for name in progress.survivors]
    request = protocol.Confirm(run=exchange.run, stage=query.stage, survivors=survivors)
    requests = dict.fromkeys(progress.survivors, request)
    replies = exchange.ask(requests, protocol.Confirmation, 0, progress.threshold)
    progress.signatures = [(positions[name], reply.signature) for name, reply in replies.items()]


def _unmasked(exchange: Exchange, query: Query) -> Array:
    progress = exchange.progress
    positions = _positions(progress)
    request = protocol.Unmask(run=exchange.run, stage=query.stage, signatures=progress.signatures)
    replies = exchange.ask(
        {progress.peers[position].name: request for position, _ in progress.signatures},
        protocol.Reveal,
        (masking.SEED + 2) * len(progress.peers),
        progress.threshold,
        lambda reply: [*map(len, reply.shares)] == [masking.SEED] * len(progress.envelopes),
    )
    reveals = {positions[name]: reply.shares for name, reply in replies.items()}
    try:
        return masking.unmasked(
            query.format.unpack(progress.masked),
            _sharers(progress),
            [positions[name] for name in progress.survivors],
            reveals,
            progress.threshold,
            context_of(exchange.run, query.stage),
        )
    except ValueError as error:
        raise RunError(f"A site has spoiled the sum: {error}. Start a new run.") from None


def _positions(progress: OpenSum) -> dict[str, int]:
    return {peer.name: position for position, peer in enumerate(progress.peers)}


def _sharers(progress: OpenSum) -> dict[int, Advert]:
    """The peers that have shared their seeds, by position."""
    peers = enumerate(progress.peers)
    return {position: peer.advert for position, peer in peers if peer.name in progress.envelopes}
