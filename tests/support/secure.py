"""Runs with a secure sum or noise: their totals, their replies, and sites that die in them."""

from flwr.app import Message

from fedsift import protocol
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.protocol.transport import unwrap
from strategies.aggregation import aggregator_for
from strategies.method import method_of
from tests.support.runs import request_in

REPLIES = {
    protocol.Describe: protocol.Description,
    protocol.Compute: protocol.Summand,
    protocol.Draft: protocol.Initial,
    protocol.Sign: protocol.Signatures,
    protocol.Enrol: protocol.Scores,
    protocol.Offer: protocol.Bids,
    protocol.Collect: protocol.Uploads,
    protocol.Close: protocol.Closed,
    protocol.Advertise: protocol.Keys,
    protocol.Share: protocol.Shares,
    protocol.Confirm: protocol.Confirmation,
    protocol.Unmask: protocol.Reveal,
}


def totals_of(done, stages=None):
    state = done.state
    noise = aggregator_for(state.terms.privacy).noise
    totals = method_of(state.terms).totals(state.schema_, state.sums.sites, noise)
    for total in state.sums.totals[:stages]:
        totals.take(total)
    return totals


def listening(heard, grid=EmbeddedGrid):
    """A grid that adds each request and its reply to `heard`."""

    def tapped(node):
        def handle(message: Message):
            reply, request = node(message), request_in(message)
            if reply.has_content() and type(request) in REPLIES:
                heard.append((request, REPLIES[type(request)].unpack(unwrap(reply.content))))
            return reply

        return handle

    return lambda nodes: grid({number: tapped(node) for number, node in nodes.items()})


def dying(step, stage, positions):
    """A grid in which these sites fall silent for good, at that step of that sum."""
    dead = set()

    def mortal(at, node):
        def handle(message):
            request = request_in(message)
            if (
                at in positions
                and type(request) is step
                and getattr(request, "stage", stage) == stage
            ):
                dead.add(at)
            return None if at in dead else node(message)

        return handle

    return lambda nodes: EmbeddedGrid(
        {n: mortal(at, node) for at, (n, node) in enumerate(nodes.items())}
    )
