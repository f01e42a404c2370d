"""From formats 1 and 3 to format 4: the files of a site's store that held requests."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgpack

from fedsift.common import files
from fedsift.errors import UserError
from fedsift.storage import formats, records
from fedsift.storage.formats import Content
from fedsift.storage.migrations import format_3_values as values
from fedsift.storage.site import Agreement, Enrolment, Received, Vector, study_id
from fedsift.values import Schema, Terms


def upgrade(root: Path) -> None:
    """Migrate a store in place. What is damaged is dropped, and the site then rejoins."""
    for path in list(root.glob("held/[0-9a-f]*")):
        if not formats.is_current(path):
            with suppress(files.DamagedError), formats.reading(path):
                study = _read(path)
                terms = values.terms(study["plan"], study["reading"], study)
                records.save(path.with_name(study_id(terms)), terms)
            path.unlink()

    old_runs = list(root.glob("runs/*/terms"))
    _move_approvals(root / "approved", old_runs)
    for path in old_runs:
        folder = path.parent
        with suppress(UserError), formats.reading(path):
            _upgrade_run(folder)
        # `terms` goes first, so that a crash either repeats all of this or none.
        for old in [path, *(folder / name for name in ("sign", "enrol", "told"))]:
            old.unlink(missing_ok=True)
        for old in folder.glob("drawn-*"):
            old.unlink()


def _move_approvals(approved: Path, old_runs: list[Path]) -> None:
    """Give approvals their new IDs. The old files go, since deleting them would withdraw none."""
    moved = []
    for path in old_runs:
        with suppress(UserError), formats.reading(path):
            study = _read(path).get("study")
            if study and (approved / _old_id(study)).exists():
                files.write(approved / study_id(_terms(path.parent)), b"")
                moved.append(approved / _old_id(study))
    for approval in moved:
        approval.unlink(missing_ok=True)


def _terms(folder: Path) -> Terms:
    old = _read(folder / "terms")
    study = old.get("study", {})
    plan = study.get("plan") or _read(folder / "sign")["plan"]
    return values.terms(plan, old["reading"], study, standing=(folder / "visit").exists())


def _upgrade_run(folder: Path) -> None:
    old, setup, terms = _read(folder / "terms"), _read(folder / "sign"), _terms(folder)
    for path in folder.glob("drawn-*"):
        drawn, name = _read(path), path.name.removeprefix("drawn-")
        if not terms.standing and name not in ("trials", "scores"):  # those have other fields now
            records.save(folder / f"exact-{name}", Vector(packed=drawn["plain"]))
        if terms.noised:
            records.save(folder / f"noised-{name}", Vector(packed=drawn["noised"]))
    if told := _read(folder / "told"):
        if terms.masked and not terms.noised:
            values.results_in(told.get("totals", []), setup["schema_"])
        records.save(folder / "received", Received.model_validate(told))
    if setup:
        records.save(folder / "schema", Schema.model_validate(setup["schema_"]))
    if enrol := _read(folder / "enrol"):
        records.save(folder / "enrolment", _enrolment(enrol, setup["schema_"]))
    agreement = Agreement(
        terms=terms, labelled=old["fingerprint"], unlabelled=old.get("unlabelled")
    )
    records.save(folder / "agreement", agreement)


def _enrolment(old: Content, schema: Content) -> Enrolment:
    priors: Content = {name: values.pooled(sums) for name, sums in old.get("pooled", {}).items()}
    priors |= {name: values.class_means(start) for name, start in old["head_starts"].items()}
    return Enrolment.model_validate({"schema_": schema, "scales": old["scales"], "priors": priors})


def _old_id(study: Content) -> str:
    return hashlib.sha256(msgpack.packb(study | {"version": 0})).hexdigest()[:24]


def _read(path: Path) -> Content:
    return formats.read(path)[1] if path.exists() else {}
