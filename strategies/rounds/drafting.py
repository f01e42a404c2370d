"""The encoders' initial weights. The coordinator makes heads, and a site makes networks."""

from typing import NamedTuple

from fedsift import limits, protocol
from fedsift.common.records import Weights
from fedsift.common.seeds import generator
from fedsift.errors import RunError, UserError
from fedsift.models.designs import is_head, parts_of
from fedsift.models.encoders import build
from fedsift.storage.checkpoint import GroupWeights
from strategies.recipe import recipe_of
from strategies.rounds.budgets import room
from strategies.rounds.session import Session

SITES_ASKED = 3


class Drafts(NamedTuple):
    weights: dict[str, list[Weights]]
    """For each part, those of each candidate."""
    sizes: dict[str, int]
    """The bytes that it takes to deliver them."""


def initial_weights(session: Session, founders: list[str]) -> Drafts:
    schema, training = session.state.schema_, session.terms.training
    parts = parts_of(training, schema, schema.modalities)
    weights, sizes = {}, {}
    for part in parts:
        if is_head(training, schema, part):
            weights[part] = _heads(session, part)
            blank = training.candidates == 1  # zeros cost nothing to deliver
            sizes[part] = 0 if blank else sum(map(snapshot_size, weights[part]))

    if networks := [part for part in parts if part not in weights]:
        drafted = _draft(session, founders, networks, dict.fromkeys(parts, 0))
        weights |= drafted.weights
        sizes |= drafted.sizes
    return Drafts({part: weights[part] for part in parts}, sizes)


def snapshot_size(weights: Weights) -> int:
    return len(GroupWeights(weights=weights).pack())


def _heads(session: Session, part: str) -> list[Weights]:
    head = build(session.terms.training, session.state.schema_, part)
    recipe = recipe_of(session.terms)
    candidates = []
    for index in range(session.terms.training.candidates):
        rng = generator(session.settings.seed, "initial", part, index)
        candidates.append(recipe.shared_layers(head.initial(rng)[part]))
    return candidates


def _draft(
    session: Session, founders: list[str], parts: list[str], snapshots: dict[str, int]
) -> protocol.Initial:
    """Ask the site with the most room in its budget, and of equals the first by name."""
    state, budgets = session.state, session.budgets
    members = {name: state.members[name] for name in founders}
    wrapping = budgets.collect(parts)
    # The same for every site, so that raising the budget does not change who is asked.
    least_up = max(budgets.least(member.profile, snapshots)[0] for member in members.values())
    reserved = wrapping + least_up
    rooms = {name: room(member.budget.up, reserved) for name, member in members.items()}

    for name in sorted(rooms, key=lambda name: (-rooms[name], name))[:SITES_ASKED]:
        draft = protocol.Draft(run=state.run, schema_=state.schema_, parts=parts, room=rooms[name])
        largest = {name: rooms[name] + wrapping}
        replies = session.link.ask({name: draft}, protocol.Initial, largest, session.settings.wait)
        reply = replies.get(name)
        if reply is None or sorted(reply.sizes) != sorted(parts):
            continue
        size = sum(reply.sizes.values())
        if size > limits.MESSAGE_BYTES:
            raise UserError(f"The initial weights cannot be sent: {limits.TOO_LARGE_A_MESSAGE}")
        if not reply.weights:
            raise UserError(
                "One site must send the initial weights, and no budget-up allows it."
                f" The least that would do is {reserved + size} bytes."
            )
        candidates = session.terms.training.candidates
        if all(len(reply.weights.get(part, [])) == candidates for part in parts):
            return reply
    raise RunError("No site could make the initial weights. The messages above say why.")
