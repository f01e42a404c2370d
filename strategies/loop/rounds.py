"""One round: offer, select, collect, average."""

import logging
import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from fedsift import codec, protocol
from fedsift.seeds import generator
from strategies.loop.hooks import Bid, Round, Update
from strategies.loop.session import Session
from strategies.loop.state import Part
from strategies.maths.averaging import norm

log = logging.getLogger("fedsift")
ABSURD = 20
"""An update this many times the size of both the weights and the other updates is refused."""


def play(session: Session, number: int) -> dict[str, Any] | None:
    """Returns the round's entry for the history, or None if too few sites answered."""
    state, settings, budgets = session.state, session.settings, session.budgets
    offers = _offers(session, number)
    largest = {
        site: budgets.bids(state.members[site].description) + budgets.uploads(offer.upload)
        for site, offer in offers.items()
    }
    # A site whose budget leaves no room for an offer is excused, unless it was asked before.
    unasked = set(session.enrolled()) - set(offers)
    resting = sum(not any(session.journal.this_round(site)) for site in unasked)
    answers = session.link.ask(offers, protocol.Bids, largest, settings.deadline)
    if not offers:
        log.warning("No site's budget leaves room for round %d.", number)
    if len(answers) < math.ceil(settings.quorum * (len(state.members) - resting)):
        return None
    for site, answer in answers.items():
        session.acknowledge(site, offers[site])
        state.members[site].correct = answer.correct

    bids = [bid for site, answer in answers.items() for bid in _bids(session, number, site, answer)]
    round = Round(number, bids, generator(settings.seed, "round", number))
    asked = {site: offers[site].upload for site in answers}
    uploads: dict[str, protocol.Uploads] = dict(answers)
    if state.plan.upload == "on-collect":
        for site, answer in answers.items():
            if answer.updates:
                session.journal.trouble(site, "was refused", "it sent an update unasked")
        asked, uploads = _collect(session, number, session.hooks.select(round) if bids else [])

    used = {}
    for name, blobs in _by_part(session, asked, uploads).items():
        if updates := _screen(session, state.parts[name], blobs):
            session.hooks.average(round, state.parts[name], updates)
            used[name] = [update.site for update in updates]
            for update in updates:
                state.members[update.site].last_used[name] = number
    impacts = defaultdict(list)
    for bid in bids if state.plan.impact else ():
        impacts[bid.modality].append(bid.impact)
    return {
        "answered": len(answers),
        "uploads": used,
        "impact": {name: float(np.mean(values)) for name, values in sorted(impacts.items())},
    }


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
            shareable = session.current(site, offer.deliveries) - set(private)
            stalest_first = sorted(
                shareable, key=lambda part: (member.last_used.get(part, 0), part)
            )
            offer.upload = _affordable(session, stalest_first, up)
        offers[site] = offer
    return offers


def _bids(session: Session, number: int, site: str, answer: protocol.Bids) -> list[Bid]:
    """A site's bids for parts that it holds in their latest version and could afford to send."""
    state, member, bids = session.state, session.state.members[site], []
    up, down = session.budgets.left(site, member)
    for name in sorted(set(answer.bids) & session.current(site, [])):
        raw, part = answer.bids[name], state.parts[name]
        if state.plan.candidates > 1:
            part.members[site] = min(raw.candidate, state.plan.candidates - 1)
        covered = session.budgets.uploads([name]) <= up and session.budgets.collect([name]) <= down
        if covered or state.plan.upload == "with-offer":
            bid = Bid(
                site=site,
                modality=name,
                group=part.members[site],
                samples=member.description.n_train,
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
            steps[site] = session.step(protocol.Collect, site, number, upload=parts)
    largest = {site: session.budgets.uploads(step.upload) for site, step in steps.items()}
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


def _by_part(
    session: Session, asked: dict[str, list[str]], uploads: dict[str, protocol.Uploads]
) -> dict[str, dict[str, bytes]]:
    blobs: dict[str, dict[str, bytes]] = defaultdict(dict)
    for site, reply in uploads.items():
        for name, blob in reply.updates.items():
            if name in asked[site]:
                blobs[name][site] = blob
            else:
                session.journal.trouble(site, "was refused", "it sent an update unasked")
    return dict(sorted(blobs.items()))


def _screen(session: Session, part: Part, blobs: dict[str, bytes]) -> list[Update]:
    """The updates that have the right shapes, are finite, and are of a believable size."""
    like = part.encoders[0].weights
    updates, sizes = [], []
    for site, blob in blobs.items():
        decode = partial(codec.decode, blob, like, part.bits)
        try:
            sizes.append(norm({k: v for k, v in decode().items() if like[k].dtype.kind == "f"}))
            updates.append(Update(site, session.state.members[site].description.n_train, decode))
        except ValueError as error:
            session.journal.trouble(site, "was refused", f"its update of {part.name!r}: {error}")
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
