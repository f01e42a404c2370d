"""Runs with a secure sum or noise: their totals, their replies, and sites that die in them."""

from flwr.app import Message

from fedsift import protocol
from fedsift.config.policy import privacy_of
from fedsift.config.settings import Settings
from fedsift.data.federation import reading_of
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.protocol.transport import unwrap
from strategies.sift.summed.exact import Exact
from strategies.sift.summed.noisy import Noisy
from tests.support.runs import request_in

REPLIES = {
    protocol.Describe: protocol.Description,
    protocol.Advertise: protocol.Advert,
    protocol.Share: protocol.Shares,
    protocol.Add: protocol.Summand,
    protocol.Confirm: protocol.Confirmation,
    protocol.Unmask: protocol.Reveal,
    protocol.Conclude: protocol.Ready,
}


def course_of(done, stages=None):
    state = done.state
    settings = Settings.of(state.config)
    kind = Exact if settings.epsilon == "none" else Noisy
    course = kind(
        state.schema_, state.plan, reading_of(settings), privacy_of(settings), state.summing.sites
    )
    course.take(state.summing.totals[:stages])
    return course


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
            if at in positions and type(request) is step and request.stage == stage:
                dead.add(at)
            return None if at in dead else node(message)

        return handle

    return lambda nodes: EmbeddedGrid(
        {n: mortal(at, node) for at, (n, node) in enumerate(nodes.items())}
    )
