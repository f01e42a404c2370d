"""A whole run: describe, sign, group, the rounds, the close; or what a checkpoint lacks."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedsift import protocol
from fedsift.common import files
from fedsift.common.words import percent, size
from fedsift.config.policy import privacy_of
from fedsift.config.settings import Config, Settings
from fedsift.data.checks import NO_LABELS
from fedsift.data.federation import reading_of
from fedsift.errors import RunError, UserError
from fedsift.maths import metrics
from fedsift.models.encoders import check_encoder
from fedsift.protocol.transport import Roll
from fedsift.report import write_report
from fedsift.report.tracker import Tracker
from fedsift.schema import agreement
from strategies.loop import enrolment, results, rounds
from strategies.loop.hooks import Hooks
from strategies.loop.journal import Journal
from strategies.loop.link import Link
from strategies.loop.session import Session
from strategies.loop.state import State

log = logging.getLogger("fedsift")

ATTEMPTS = 3
"""At a round that lacks its quorum."""
SETTLE_SECONDS = 10.0
"""With no number of sites to wait for, the run starts when none has arrived for this long."""
GRACE_SECONDS = 120.0
"""How long a resumed run and the close wait for absent members, if the deadline is no shorter."""
_MAY_CHANGE = {"rounds", "resume", "out", "data", "sites", "wait", "deadline", "quorum", "tracker"}


def run(hooks: Hooks, settings: Settings, config: Config, grid: Grid, out: Path) -> dict[str, Any]:
    """Returns the summary."""
    journal = Journal(out, Tracker(settings.tracker, out, config))
    with writing(out), journal.open(settings.resume) as state, closing(journal.tracker):
        describe = describe_of(hooks, settings, state)
        link = Link(grid, journal, describe.run)
        if state is None:
            session = _begin(hooks, settings, config, link, journal, describe)
        else:
            _check_resume(state, settings, config, out)
            session = Session(hooks, settings, state, link, journal, describe, _may_stop(config))
            check_erasures(session.link.roll, session.state, session.journal.out)
            if session.finished and _is_closed(session):
                link.meet(describe, settings.deadline)  # a site that is here checks its data
                write_report(out)
                return files.read_json(out / "summary.json")
            log.info("Going on after round %d.", state.round)
            if not session.finished:
                _gather(session, everyone=True)
                _check_budgets(session)
        return _finish(session)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write in {out}: {error.strerror}. The last checkpoint is whole;"
            " mend this, then add --resume."
        ) from error


def describe_of(hooks: Hooks, settings: Settings, state: State | None) -> protocol.Describe:
    plan = state.plan if state else hooks.final_plan()
    return protocol.Describe(
        run=state.run if state else secrets.token_hex(8),
        version=protocol.VERSION,
        reading=reading_of(settings, state.rules if state else protocol.RULES),
        sums=state is None and plan.signature == "sums",
        privacy=privacy_of(settings),
        strategy=hooks.name,
        rounds=0 if settings.guarded else settings.most_rounds,
        plan=plan,
    )


def _may_stop(config: Config) -> bool:
    return config["rounds"] == "auto"


def _is_closed(session: Session) -> bool:
    """A summary stays until the next close, so it may be of fewer rounds."""
    path = session.journal.out / "summary.json"
    with suppress(FileNotFoundError, files.DamagedError):
        scored, absent = results.earlier_scores(session), session.link.roll.revoked
        complete = not scored or set(session.state.members) <= {*scored, *absent}
        return complete and files.read_json(path)["rounds"] == session.state.round
    return False


def check_erasures(roll: Roll, state: State, out: Path) -> None:
    if erased := {name for name, _ in roll.erasures} & roll.revoked & set(state.members):
        raise UserError(
            f"Site {min(erased)!r} is to be erased, but cannot be taken out of this run's scales"
            f" and trained weights. Delete {out} and start a new run, which"
            " replaces the other sites' models."
        )


def _check_budgets(session: Session) -> None:
    """Of a finished run that is to get more rounds."""
    summary = session.journal.out / "summary.json"
    for name, member in session.state.members.items():
        if summary.exists() and not session.budgets.can_close(name, member):
            raise UserError(f"Site {name!r} has spent its budget for this run. Start a new one.")


def _begin(
    hooks: Hooks,
    settings: Settings,
    config: Config,
    link: Link,
    journal: Journal,
    describe: protocol.Describe,
) -> Session:
    plan = hooks.final_plan()
    founders = founders_of(settings, link, describe)
    if not any(site.n_train and site.classes for site in founders):
        raise UserError(f"The run cannot start: {NO_LABELS}")
    shapes = {site.name: site.modalities for site in founders}
    if conflicts := agreement.conflicts(shapes, {site.name: site.classes for site in founders}):
        raise UserError("\n".join(conflicts))
    built = agreement.build(founders, plan)
    state = State(run=describe.run, config=config, schema_=built, plan=plan, rules=protocol.RULES)
    check_encoder(plan, state.schema_)
    expected = max(site.peers for site in founders) or settings.sites
    complete = expected != "auto" and len(founders) >= expected
    hooks.check({site.name: list(site.modalities) for site in founders}, complete)
    modalities, classes = ", ".join(state.schema_.modalities), len(state.schema_.classes)
    log.info("%s: %d sites, %d classes, with %s.", hooks.name, len(founders), classes, modalities)
    describe = describe.but(sums=False)  # the frame is made
    session = Session(hooks, settings, state, link, journal, describe, _may_stop(config))
    groupings = enrolment.found(session, founders)
    results.save_groupings(journal.out, hooks.name, len(state.members), groupings)
    _commit(session, {"answered": len(session.enrolled())})
    return session


def founders_of(
    settings: Settings, link: Link, describe: protocol.Describe
) -> list[protocol.Description]:
    latest = time.monotonic()
    wanted = 0 if settings.sites == "auto" else settings.sites

    def complete() -> bool:
        nonlocal latest, wanted
        if link.meet(describe, settings.wait):
            latest = time.monotonic()
        peers = max((site.peers for site in link.descriptions.values()), default=0)
        if peers and wanted not in (0, peers):
            raise UserError(f"Setting 'sites' is {wanted}, but the data has {peers}. Use 'auto'.")
        wanted = wanted or peers
        if link.hopeless:
            return True
        if wanted:  # a site that was refused gets a while to mend that
            excused = len(link.refused) * (time.monotonic() > latest + GRACE_SECONDS)
            return len(link.online()) + excused >= wanted
        return bool(link.online()) and time.monotonic() > latest + SETTLE_SECONDS

    wait_until(complete, settings.wait)
    if len(link.online()) < max(1, math.ceil(settings.quorum * wanted)):
        _give_up(link)
        raise RunError(
            f"Only {len(link.online())} of {wanted or 'the'} sites came in {settings.wait:g} s."
            " Start them, or raise 'wait'."
            + "".join(f"\n  {site!r}: {why}" for site, why in [*link.refused.items()][:5])
        )
    return [link.descriptions[name] for name in sorted(link.online())]


def _finish(session: Session) -> dict[str, Any]:
    state, out = session.state, session.journal.out
    report_due = 0.0
    while not session.finished:
        if (started := time.monotonic()) > report_due:  # at most a twentieth of the time
            write_report(out)
            report_due = time.monotonic() + max(5.0, 20 * (time.monotonic() - started))
        entry = None
        for _ in range(ATTEMPTS):
            _gather(session, everyone=False)
            if entry := rounds.play(session, state.round + 1):
                break
        if entry is None:
            raise _no_quorum(session)
        state.round += 1
        _commit(session, entry)
    if session.stopped:
        log.info("No more rounds: no held-out training samples show a gain from them.")

    _gather(session, everyone=True, excused=results.earlier_scores(session))
    scores = results.close(session)
    summary = results.summarise(session, scores)
    results.save_shared_model(session)
    entry = {"accuracy": summary["accuracy"], "answered": len(scores), "close": True}
    session.journal.write(state, state.round + 1, entry)
    session.journal.tracker.report(state.run, state.round + 1, summary)
    files.write_json(out / "summary.json", summary)
    write_report(out)
    return summary


def _gather(session: Session, everyone: bool, excused: Collection[str] = ()) -> None:
    """Meet whoever has connected, and wait for a quorum; for a short while, for `everyone`."""
    settings, link = session.settings, session.link

    def present(share: float) -> bool:
        enrolment.admit(session, link.meet(session.describe, settings.deadline))
        check_erasures(session.link.roll, session.state, session.journal.out)
        here = {*session.enrolled(), *excused}
        enough = len(here) >= max(1, math.ceil(share * len(session.expected() | here)))
        if not enough and share == settings.quorum:
            _give_up(link)
        return enough or bool(link.hopeless)

    if not wait_until(lambda: present(settings.quorum), settings.wait):
        raise _no_quorum(session)
    if everyone and not session.expected() <= {*session.enrolled(), *excused}:
        wait_until(lambda: present(1), min(settings.deadline, GRACE_SECONDS))
    for name in sorted(session.expected() - link.online() - set(excused)):
        session.journal.trouble(name, "dropped out", "it is not connected")


def _give_up(link: Link) -> None:
    if link.hopeless:
        raise RunError(
            f"{len(link.hopeless)} sites could not start. The first: {link.hopeless[0]}."
        )


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.5)
    return True


def _no_quorum(session: Session) -> RunError:
    causes = [f"\n  {t['site']!r} {t['kind']}: {t['cause']}" for t in session.journal.troubles[-5:]]
    return RunError(
        f"Too few sites answered after round {session.state.round} for quorum="
        f"{session.settings.quorum:g}. When they are back, add --resume.{''.join(causes)}"
    )


def _commit(session: Session, entry: dict[str, Any]) -> None:
    state, journal = session.state, session.journal
    members = state.members.values()
    accuracy = metrics.ratio(
        sum(min(member.correct, member.description.n_test) for member in members),
        sum(member.description.n_test for member in members),
    )
    journal.commit(state, {"accuracy": accuracy, **entry})
    log.info(
        "round %*d/%d  accuracy %s  up %s  down %s",
        len(str(session.settings.most_rounds)),
        state.round,
        session.settings.most_rounds,
        percent(accuracy),
        size(sum(traffic.up for traffic in journal.traffic.values())),
        size(sum(traffic.down for traffic in journal.traffic.values())),
    )


def _check_resume(state: State, settings: Settings, config: Config, out: Path) -> None:
    check_unchanged(state.config, config, out)
    if settings.most_rounds < state.round:
        raise UserError(
            f"The run in {out} cannot go on: 'rounds' is {settings.rounds}, but {state.round} are"
            " done. Set it back, or choose another --out."
        )


def check_unchanged(before: Config, config: Config, out: Path) -> None:
    if changes := [
        f"'{key}' was {was!r} and is now {config.get(key)!r}"
        for key, was in ({"epsilon": "none", "secure-sum": False} | before).items()
        if key not in _MAY_CHANGE and config.get(key) != was
    ]:
        raise UserError(
            f"The run in {out} cannot go on: {'; '.join(changes)}."
            " Set it back, or choose another --out."
        )
