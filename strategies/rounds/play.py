"""One round: offer, select, collect, average."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

from fedsift import limits, protocol
from fedsift.common.records import storable
from fedsift.common.seeds import generator
from fedsift.errors import UserError
from fedsift.maths import codec
from fedsift.storage.checkpoint import Checkpoint
from strategies.exchange import checks
from strategies.hooks import Bid, Round, Update
from strategies.recipe import recipe_of
from strategies.rounds import deliveries
from strategies.rounds.session import Session

log = logging.getLogger("fedsift")

Answers = dict[str, protocol.Bids]
Collected = Mapping[str, tuple[list[str], protocol.Uploads]]
"""For each site, the parts that it was asked for, and its reply."""


def play(session: Session, number: int) -> dict[str, Any] | None:
    """Play a round. Returns its entry for the history, or None if too few sites answered."""
    state = session.state
    offers = _offers(session, number)
    answers = _ask_for_bids(session, number, offers)
    if answers is None:
        return None
    session.method.review(state, number, session.trusted_trials(answers))

    trusted = [site for site in answers if not state.members[site].doubted]
    bids = [bid for site in trusted for bid in _bids(session, number, site, answers[site])]
    if session.strategy.config()["rounds"] == "auto":
        untrained = session.method.untrained(state.schema_)
        bids = [bid for bid in bids if bid.modality not in untrained]
    round = Round(number, bids, generator(session.settings.seed, "round", number), state.memory)
    collected: Collected
    if session.terms.plan.upload == "on-collect":
        for site, answer in answers.items():
            if answer.updates:
                session.journal.trouble(site, "was refused", "it sent an update unasked")
        chosen = session.strategy.select(round) if bids and not session.stopped else []
        collected = _collect(session, number, chosen)
    else:
        collected = {site: (offers[site].upload, answer) for site, answer in answers.items()}

    uploads = _average(session, round, _updates(session, answers, collected))
    _normalise_memories(state)
    impacts = defaultdict(list)
    if session.terms.plan.impact:
        for bid in bids:
            impacts[bid.modality].append(bid.impact)
    mean_impacts = {name: fmean(values) for name, values in sorted(impacts.items())}
    return {"answered": len(answers), "uploads": uploads, "impact": mean_impacts}


def _offers(session: Session, number: int) -> dict[str, protocol.Offer]:
    """An offer for each site whose budget allows one, with as much in it as the budget allows."""
    state, budgets = session.state, session.budgets
    offers = {}
    for site in session.enrolled():
        member = state.members[site]
        parts = budgets.parts(member.profile)
        up, down = budgets.in_round(site)
        up -= budgets.sizes.bids(parts)
        down -= budgets.collect(parts)
        if up < 0 or down < 0:
            continue
        offer = offers[site] = session.step(protocol.Offer, site, number)
        deliveries.add_to(offer, state, site, down)
        if session.terms.plan.upload == "with-offer":
            shareable = deliveries.current_parts(state, site, offer)
            if not session.terms.training.joint:
                shareable -= set(member.profile.private)
            stalest_first = sorted(
                shareable, key=lambda part: (member.last_used.get(part, 0), part)
            )
            offer.upload = _affordable(session, stalest_first, up)
            offer.room = _room_for_arrays(session, offer.upload, up)
    if not offers:
        log.warning("No site's budget leaves room for round %d.", number)
    return offers


def _ask_for_bids(
    session: Session, number: int, offers: dict[str, protocol.Offer]
) -> Answers | None:
    """The answers to the offers, or None if they are fewer than the quorum."""
    state, budgets = session.state, session.budgets
    largest = {}
    for site, offer in offers.items():
        bids = budgets.sizes.bids(budgets.parts(state.members[site].profile))
        largest[site] = bids + budgets.uploads(offer.upload) + offer.room
    # A site whose budget leaves no room for an offer is excused, unless it was asked before.
    unasked = set(session.enrolled()) - set(offers)
    excused = sum(not any(session.journal.spent_in_round(site)) for site in unasked)

    answers = session.link.ask(offers, protocol.Bids, largest, session.settings.deadline)
    if len(answers) < math.ceil(session.settings.quorum * (len(session.expected()) - excused)):
        return None
    for site, answer in answers.items():
        deliveries.acknowledge(state, site, offers[site])
        state.members[site].correct = answer.correct
    return answers


def _bids(session: Session, number: int, site: str, answer: protocol.Bids) -> list[Bid]:
    """A site's bids for parts that it holds in their latest version and could afford to send."""
    state, budgets = session.state, session.budgets
    member = state.members[site]
    candidates = session.terms.training.candidates
    up, down = budgets.in_round(site)
    bids = []
    for name in sorted(set(answer.bids) & deliveries.current_parts(state, site)):
        raw, part = answer.bids[name], state.parts[name]
        if candidates > 1:
            part.members[site] = min(raw.candidate, candidates - 1)
        affordable = budgets.uploads([name]) <= up and budgets.collect([name]) <= down
        if affordable or session.terms.plan.upload == "with-offer":
            bid = Bid(
                site=site,
                modality=name,
                group=part.members[site],
                samples=min(raw.samples, member.profile.n_train),
                size=budgets.update(name),
                loss=raw.loss,
                impact=raw.impact,
                drift=raw.drift,
                waited=number - member.last_used.get(name, 0),
            )
            bids.append(bid)
    return bids


def _collect(session: Session, number: int, chosen: list[Bid]) -> Collected:
    budgets = session.budgets
    wanted = defaultdict(list)
    for bid in dict.fromkeys(chosen):
        wanted[bid.site].append(bid.modality)

    steps = {}
    for site, parts in wanted.items():
        up, down = budgets.in_round(site)
        parts = _affordable(session, parts, up)
        if parts and budgets.collect(parts) <= down:
            room = _room_for_arrays(session, parts, up)
            steps[site] = session.step(protocol.Collect, site, number, upload=parts, room=room)
    largest = {site: budgets.uploads(step.upload) + step.room for site, step in steps.items()}
    replies = session.link.ask(steps, protocol.Uploads, largest, session.settings.deadline)
    for site in replies:
        deliveries.acknowledge(session.state, site, steps[site])
    return {site: (steps[site].upload, reply) for site, reply in replies.items()}


def _affordable(session: Session, parts: list[str], room: float) -> list[str]:
    taken: list[str] = []
    for part in parts:
        if session.budgets.uploads([*taken, part]) <= room:
            taken.append(part)
    return taken


def _room_for_arrays(session: Session, parts: list[str], up: float) -> int:
    """What is left for a recipe's own arrays once these updates are paid for."""
    if not parts or not recipe_of(session.terms).overrides("train"):
        return 0
    return int(min(up - session.budgets.uploads(parts), limits.MESSAGE_BYTES))


def _updates(session: Session, answers: Answers, collected: Collected) -> dict[str, list[Update]]:
    """By part, the updates that were asked for and have samples behind them."""
    state = session.state
    updates = defaultdict(list)
    for site, (asked, reply) in collected.items():
        for name, blob in reply.updates.items():
            if name not in asked or name not in answers[site].bids:
                session.journal.trouble(site, "was refused", "it sent an update unasked")
                continue
            like = state.parts[name].encoders[0].weights
            decode = partial(codec.decode, blob, like, session.terms.plan.bits)
            samples = min(answers[site].bids[name].samples, state.members[site].profile.n_train)
            if samples:
                updates[name].append(Update(site, samples, decode, reply.arrays.get(name, {})))
    return dict(sorted(updates.items()))


def _average(
    session: Session, round: Round, received: dict[str, list[Update]]
) -> dict[str, list[str]]:
    """Have the strategy average the sound updates. Returns whose were used, by part."""
    used = {}
    for name, updates in received.items():
        faults = dict(checks.faulty_updates(name, session.state.parts[name], updates))
        for site, cause in faults.items():
            session.journal.trouble(site, "was refused", cause)
        sound = [update for update in updates if update.site not in faults]
        if sound:
            session.strategy.average(round, session.part(name), sound)
            used[name] = [update.site for update in sound]
            for site in used[name]:
                session.state.members[site].last_used[name] = round.number
    return used


def _normalise_memories(state: Checkpoint) -> None:
    """Give what the hooks remember the form that it will have after a restart."""
    holders = {f"part.memory of '{name}'": part for name, part in state.parts.items()}
    for name, holder in (holders | {"round.memory": state}).items():
        try:
            holder.memory = storable(holder.memory)
        except ValueError as error:
            raise UserError(f"{name}: {error}.") from None
