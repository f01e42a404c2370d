"""The scheduler for sites that are online together: a whole run, or what a checkpoint lacks."""

import logging
import math
import secrets
import time
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedsift import protocol
from fedsift.common import files
from fedsift.common.words import percent, size
from fedsift.errors import RunError, UserError
from fedsift.maths import metrics
from fedsift.report import write_report
from fedsift.report.tracker import Tracker
from fedsift.storage.checkpoint import Checkpoint
from strategies.exchange.journal import Journal
from strategies.exchange.link import ATTEMPTS, Link, wait_until
from strategies.federation import founding, outputs
from strategies.federation.cohort_outcome import outcome_of, shared_model_of
from strategies.federation.summing import sum_statistics
from strategies.hooks import Hooks
from strategies.rounds import enrolment
from strategies.rounds.closing import close, closed_sites
from strategies.rounds.play import play
from strategies.rounds.session import Session
from strategies.statistic import Phase

log = logging.getLogger("fedsift")


def run(strategy: Hooks, grid: Grid, out: Path) -> dict[str, Any]:
    """Run to the end, and return the summary."""
    settings = strategy.settings
    journal = Journal(out, Tracker(settings.tracker, out, strategy.config()))
    try:
        with journal.open(settings.resume) as state, closing(journal.tracker):
            if state is None:
                session = _begin(strategy, grid, journal)
            else:
                session = _resume(strategy, grid, journal, state)
                arrivals = session.meet()  # a site that is here also checks its data
                if _is_over(session):
                    write_report(out)
                    return files.read_json(out / "summary.json")
                enrolment.admit(session, arrivals)
                _gather_again(session)
            return _finish(session)
    except OSError as error:
        raise RunError(
            f"Cannot write in {out}: {error.strerror}. The last checkpoint is whole;"
            " mend this, then add --resume."
        ) from error


def _finish(session: Session) -> dict[str, Any]:
    """The one sequence of every run. A step that is done, or has nothing to do, is passed over."""
    state, journal = session.state, session.journal
    sum_statistics(session, Phase.REFINING)
    if not state.journal:
        groupings = enrolment.enrol_founders(session)
        outputs.write_groups(journal.out, session.strategy.name, len(state.members), groupings)
        _commit(session, {"answered": len(session.enrolled())})
    sum_statistics(session, Phase.AFTER_ENROLMENT)
    _play_rounds(session)

    if not session.terms.privacy:  # otherwise the totals hold the model, whoever is still here
        _await_quorum(session, excused=closed_sites(session))
    _await_everyone(session, excused=closed_sites(session))
    scores = close(session)
    sum_statistics(session, Phase.AFTER_CLOSE)

    summary = outputs.summary_of(outcome_of(session, scores))
    outputs.write_model(journal.out, shared_model_of(session), summary)
    entry = {"accuracy": summary["accuracy"], "answered": len(closed_sites(session)), "close": True}
    journal.write(state, state.round + 1, entry)
    journal.tracker.report(state.run, state.round + 1, summary)
    outputs.write_summary(journal.out, summary)
    return summary


def _begin(strategy: Hooks, grid: Grid, journal: Journal) -> Session:
    terms = strategy.run_terms()
    request = protocol.Describe(run=secrets.token_hex(8), terms=terms, founding=True)
    link = Link(grid, journal, request.run)
    founders = founding.await_founders(strategy.settings, link, request)
    session = Session(strategy, founding.first_state(strategy, request, founders), link, journal)
    enrolment.admit(session, [])
    return session


def _resume(strategy: Hooks, grid: Grid, journal: Journal, state: Checkpoint) -> Session:
    founding.check_unchanged(state.config, strategy.config(), journal.out)
    state.terms = state.terms.but(rounds=strategy.run_terms().rounds)
    if state.terms.rounds < state.round:
        raise UserError(
            f"The run in {journal.out} cannot go on: 'rounds' is {state.terms.rounds}, but"
            f" {state.round} are done. Set it back, or choose another --out."
        )
    return Session(strategy, state, Link(grid, journal, state.run), journal)


def _is_over(session: Session) -> bool:
    """Whether the summary is of the last round, and every member has had the close."""
    closed = closed_sites(session)
    if session.terms.privacy:  # a newcomer gets the model too, which changes no total
        is_closed = session.expected() | session.link.online() <= closed
    else:
        is_closed = not closed or session.expected() <= closed
    if not (session.finished and is_closed):
        return False
    with suppress(FileNotFoundError, files.DamagedError):
        summary = files.read_json(session.journal.out / "summary.json")
        return summary["rounds"] == session.state.round
    return False


def _gather_again(session: Session) -> None:
    """Give the members of a resumed run a while to come back."""
    state, link = session.state, session.link
    if not link.online():
        founding.give_up_if_hopeless(link)
    log.info("Going on after round %d.", state.round)
    if not state.journal:

        def all_are_here() -> bool:
            enrolment.admit(session, session.meet())
            awaited = session.expected() - closed_sites(session)
            return awaited <= link.online() or bool(link.hopeless)

        wait_until(all_are_here, min(session.settings.deadline, founding.GRACE_SECONDS))
    elif not session.finished:
        _await_quorum(session)
        _await_everyone(session)
        if (session.journal.out / "summary.json").exists():  # it was closed, and gets more rounds
            for name in state.members:
                if not session.budgets.can_close(name):
                    raise UserError(
                        f"Site {name!r} has spent its budget for this run. Start a new one."
                    )


def _play_rounds(session: Session) -> None:
    state = session.state
    report_due = 0.0
    while not session.finished:
        began = time.monotonic()
        if began > report_due:  # the report takes at most a twentieth of the time
            write_report(session.journal.out)
            report_due = time.monotonic() + max(5.0, 20 * (time.monotonic() - began))
        for _ in range(ATTEMPTS):
            _await_quorum(session)
            _note_absent(session)
            if entry := play(session, state.round + 1):
                break
        else:
            raise _no_quorum(session)
        state.round += 1
        _commit(session, entry)
    if session.stopped and not session.terms.reading.task:
        log.info("No more rounds: no held-out training samples show a gain from them.")


def _await_quorum(session: Session, excused: Collection[str] = ()) -> None:
    def is_quorate() -> bool:
        here = _enrol_arrivals(session) | set(excused)
        needed = max(1, math.ceil(session.settings.quorum * len(session.expected() | here)))
        if len(here) < needed:
            founding.give_up_if_hopeless(session.link)
        return len(here) >= needed or bool(session.link.hopeless)

    if not wait_until(is_quorate, session.settings.wait):
        raise _no_quorum(session)


def _await_everyone(session: Session, excused: Collection[str] = ()) -> None:
    """Wait a short while for all members, and go on without those that do not come."""

    def all_are_here() -> bool:
        here = _enrol_arrivals(session) | set(excused)
        return session.expected() <= here or bool(session.link.hopeless)

    wait_until(all_are_here, min(session.settings.deadline, founding.GRACE_SECONDS))
    _note_absent(session, excused)


def _enrol_arrivals(session: Session) -> set[str]:
    """Enrol whoever has connected, and return all who are here and enrolled."""
    enrolment.admit(session, session.meet())
    enrolment.enrol_waiting(session)
    return set(session.enrolled())


def _note_absent(session: Session, excused: Collection[str] = ()) -> None:
    for name in sorted(session.expected() - session.link.online() - set(excused)):
        session.journal.trouble(name, "dropped out", "it is not connected")


def _no_quorum(session: Session) -> RunError:
    return RunError(
        f"Too few sites answered after round {session.state.round} for quorum="
        f"{session.settings.quorum:g}. When they are back, add --resume."
        + session.journal.latest_troubles()
    )


def _commit(session: Session, entry: dict[str, Any]) -> None:
    state, journal = session.state, session.journal
    members = state.members.values()
    accuracy = metrics.ratio(
        sum(min(member.correct, member.profile.n_test) for member in members),
        sum(member.profile.n_test for member in members),
    )
    has_classes = not session.terms.reading.task
    journal.commit(state, {"accuracy": accuracy if has_classes else None, **entry})
    if has_classes and not session.terms.is_summed:
        rounds = session.terms.rounds
        up, down = map(size, journal.total_bytes())
        progress = f"{state.round:{len(str(rounds))}}/{rounds}"
        log.info("round %s  accuracy %s  up %s  down %s", progress, percent(accuracy), up, down)
