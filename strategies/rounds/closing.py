"""The close of a run, at which each site saves its model and scores it."""

from contextlib import suppress

from fedsift import protocol
from fedsift.common import files
from fedsift.errors import RunError
from fedsift.storage import records
from fedsift.storage.checkpoint import Closing
from fedsift.values import FinalScores
from strategies.exchange import checks
from strategies.rounds import deliveries
from strategies.rounds.session import Session


def close(session: Session) -> dict[str, FinalScores]:
    """Close with every site that is here. Returns the scores, with those of an earlier close."""
    state, budgets, journal = session.state, session.budgets, session.journal
    steps = {}
    for site in session.enrolled():
        if budgets.can_close(site):
            steps[site] = session.step(protocol.Close, site, state.round)
            deliveries.add_to(steps[site], state, site, budgets.remaining(site)[1])
        else:
            journal.trouble(site, "dropped out", "restarts have used up its budget")
    largest = dict.fromkeys(steps, budgets.sizes.closed)
    replies = session.link.ask(steps, protocol.Closed, largest, session.settings.deadline)

    scores = _earlier_scores(session)
    for site, reply in replies.items():
        profile = state.members[site].profile
        if session.terms.privacy:
            state.served = sorted({*state.served, site})
        elif reply.scores and checks.scores_add_up(
            reply.scores, profile, state.schema_, state.terms
        ):
            scores[site] = reply.scores
        else:
            journal.trouble(site, "was refused", "its final scores do not add up")

    if scores:
        closing = Closing(run=state.run, round=state.round, scores=scores)
        records.save(journal.out / "closing", closing)
    elif session.terms.privacy:
        journal.save(state)
    else:
        raise RunError("No site answered at the close. When they are back, add --resume.")
    return scores


def closed_sites(session: Session) -> set[str]:
    """The sites that have answered a close after the present round."""
    return {*_earlier_scores(session), *session.state.served}


def _earlier_scores(session: Session) -> dict[str, FinalScores]:
    state = session.state
    with suppress(FileNotFoundError, files.DamagedError):
        closing = records.load(session.journal.out / "closing", Closing)
        if (closing.run, closing.round) == (state.run, state.round):
            return closing.scores
    return {}
