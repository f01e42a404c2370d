"""One round: offer, select, collect, average."""

import logging
import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from fedsift import limits, protocol
from fedsift.common.records import storable
from fedsift.common.seeds import generator
from fedsift.errors import UserError
from fedsift.maths import codec
from strategies.loop.hooks import Bid, Round, Update
from strategies.loop.session import Session
from strategies.loop.state import Part, State
from strategies.maths.averaging import norm

log = logging.getLogger("fedsift")
ABSURD = 20
"""An update this many times the size of both the weights and the other updates is refused."""


def play(session: Session, number: int) -> dict[str, Any] | None:
    """Returns the round's entry for the history, or None if too few sites answered."""
    state, settings, budgets = session.state, session.settings, session.budgets
    offers = _offers(session, number)
    largest = {
        site: budgets.bids(state.members[site].description)
        + budgets.uploads(offer.upload)
        + offer.room
        for site, offer in offers.items()
    }
    # A site whose budget leaves no room for an offer is excused, unless it was asked before.
    unasked = set(session.enrolled()) - set(offers)
    resting = sum(not any(session.journal.this_round(site)) for site in unasked)
    answers = session.link.ask(offers, protocol.Bids, largest, settings.deadline)
    if not offers:
        log.warning("No site's budget leaves room for round %d.", number)
    if len(answers) < math.ceil(settings.quorum * (len(session.expected()) - resting)):
        return None
    for site, answer in answers.items():
        session.acknowledge(site, offers[site])
        state.members[site].correct = answer.correct
    session.hooks.review(
        state, number, [a.trials for a in answers.values() if a.trials is not None]
    )

    bids = [bid for site, answer in answers.items() for bid in _bids(session, number, site, answer)]
    round = Round(number, bids, generator(settings.seed, "round", number), state.memory)
    asked = {site: offers[site].upload for site in answers}
    uploads: dict[str, protocol.Uploads] = dict(answers)
    if state.plan.upload == "on-collect":
        for site, answer in answers.items():
            if answer.updates:
                session.journal.trouble(site, "was refused", "it sent an update unasked")
        asked, uploads = _collect(
            session, number, session.hooks.select(round) if bids and not session.stopped else []
        )

    used = {}
    for name, received in _by_part(session, answers, asked, uploads).items():
        if updates := _screen(session, state.parts[name], received):
            session.hooks.average(round, state.parts[name], updates)
            used[name] = [update.site for update in updates]
            for update in updates:
                state.members[update.site].last_used[name] = number
    _keep_memories(state)
    impacts = defaultdict(list)
    for bid in bids if state.plan.impact else ():
        impacts[bid.modality].append(bid.impact)
    return {
        "answered": len(answers),
        "uploads": used,
        "impact": {name: float(np.mean(values)) for name, values in sorted(impacts.items())},
    }


def _keep_memories(state: State) -> None:
    """Give what the hooks remember the form that it will have after a restart."""
    holders = {f"part.memory of '{name}'": part for name, part in state.parts.items()}
    for name, holder in (holders | {"round.memory": state}).items():
        try:
            holder.memory = storable(holder.memory)
        except ValueError as error:
            raise UserError(f"{name}: {error}.") from None


def _offers(session: Session, number: int) -> dict[str, protocol.Offer]:
    """An offer for each site whose budget allows one, with as much in it as the budget allows."""
    state, budgets, offers = session.state, session.budgets, {}
    for site in session.enrolled():
        member = state.members[site]
        parts = list(dict(session.wanted(site)))
        up, down = budgets.left(site, member)
        up -= budgets.bids(member.description)
        if up < 0 or down < budgets.collect(parts):
            continue
        offer = session.step(protocol.Offer, site, number)
        session.with_deliveries(offer, site, down - budgets.collect(parts))
        if state.plan.upload == "with-offer":
            private = [] if state.plan.joint else member.description.private
            shareable = session.current(site, offer) - set(private)
            stalest_first = sorted(
                shareable, key=lambda part: (member.last_used.get(part, 0), part)
            )
            offer.upload = _affordable(session, stalest_first, up)
            offer.room = _room(session, offer.upload, up)
        offers[site] = offer
    return offers


def _bids(session: Session, number: int, site: str, answer: protocol.Bids) -> list[Bid]:
    """A site's bids for parts that it holds in their latest version and could afford to send."""
    state, member, bids = session.state, session.state.members[site], []
    up, down = session.budgets.left(site, member)
    for name in sorted(set(answer.bids) & session.current(site)):
        raw, part = answer.bids[name], state.parts[name]
        if state.plan.candidates > 1:
            part.members[site] = min(raw.candidate, state.plan.candidates - 1)
        covered = session.budgets.uploads([name]) <= up and session.budgets.collect([name]) <= down
        if covered or state.plan.upload == "with-offer":
            bid = Bid(
                site=site,
                modality=name,
                group=part.members[site],
                samples=min(raw.samples, member.description.n_train),
                size=session.budgets.update(name),
                loss=raw.loss,
                impact=raw.impact,
                drift=raw.drift,
                waited=number - member.last_used.get(name, 0),
            )
            bids.append(bid)
    return bids


def _collect(
    session: Session, number: int, chosen: list[Bid]
) -> tuple[dict[str, list[str]], dict[str, protocol.Uploads]]:
    wishes = defaultdict(list)
    for bid in dict.fromkeys(chosen):
        wishes[bid.site].append(bid.modality)
    steps = {}
    for site, parts in wishes.items():
        up, down = session.budgets.left(site, session.state.members[site])
        if (parts := _affordable(session, parts, up)) and session.budgets.collect(parts) <= down:
            room = _room(session, parts, up)
            steps[site] = session.step(protocol.Collect, site, number, upload=parts, room=room)
    largest = {site: session.budgets.uploads(s.upload) + s.room for site, s in steps.items()}
    replies = session.link.ask(steps, protocol.Uploads, largest, session.settings.deadline)
    for site in replies:
        session.acknowledge(site, steps[site])
    return {site: steps[site].upload for site in replies}, replies


def _affordable(session: Session, parts: list[str], room: float) -> list[str]:
    taken: list[str] = []
    for part in parts:
        if session.budgets.uploads([*taken, part]) <= room:
            taken.append(part)
    return taken


def _room(session: Session, parts: list[str], up: float) -> int:
    """What is left for a recipe's own arrays once these updates are paid for."""
    if not parts or not session.state.plan.recipe:
        return 0
    return int(min(up - session.budgets.uploads(parts), limits.MESSAGE_BYTES))


def _by_part(
    session: Session,
    answers: dict[str, protocol.Bids],
    asked: dict[str, list[str]],
    uploads: dict[str, protocol.Uploads],
) -> dict[str, list[Update]]:
    """The updates that were asked for and have samples behind them. None is checked yet."""
    updates = defaultdict(list)
    for site, reply in uploads.items():
        for name, blob in reply.updates.items():
            if name not in asked[site] or name not in answers[site].bids:
                session.journal.trouble(site, "was refused", "it sent an update unasked")
                continue
            part, about = session.state.parts[name], session.state.members[site].description
            decode = partial(codec.decode, blob, part.encoders[0].weights, part.bits)
            if samples := min(answers[site].bids[name].samples, about.n_train):
                updates[name].append(Update(site, samples, decode, reply.arrays.get(name, {})))
    return dict(sorted(updates.items()))


def _screen(session: Session, part: Part, received: list[Update]) -> list[Update]:
    """The updates that have the right shapes, are finite, and are of a believable size."""
    like = part.encoders[0].weights
    updates, sizes = [], []
    for update in received:
        try:
            difference = update.difference()
        except ValueError as error:
            cause = f"its update of {part.name!r}: {error}"
            session.journal.trouble(update.site, "was refused", cause)
            continue
        sizes.append(norm({k: v for k, v in difference.items() if like[k].dtype.kind == "f"}))
        updates.append(update)
    scales = [
        norm({k: v for k, v in e.weights.items() if v.dtype.kind == "f"}) for e in part.encoders
    ]
    usual = sorted(sizes)[(len(sizes) - 1) // 2] if len(sizes) > 1 else 0
    sane = []
    for update, size in zip(updates, sizes, strict=True):
        if size <= ABSURD * max(scales[part.members[update.site]], usual, 1):
            sane.append(update)
        else:
            cause = f"its update of {part.name!r} is absurdly large (norm {size:.3g})"
            session.journal.trouble(update.site, "was refused", cause)
    return sane
