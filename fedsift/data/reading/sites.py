"""Reading a site in any form, and several sites from one sheet."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedsift.common.records import Array
from fedsift.data.formats.names import parse_labels
from fedsift.data.formats.sheet import Sheet
from fedsift.data.numbering import rows_by
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.layouts import Layout, plan_layout
from fedsift.data.planning.roles import plan_roles
from fedsift.data.reading.arrays import read_npz
from fedsift.data.reading.folders import read_files
from fedsift.data.reading.listing import read_listing, read_listings
from fedsift.data.reading.outcomes import with_outcomes
from fedsift.data.reading.recordings import read_recordings
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError, nearest
from fedsift.values import Decision, Reading, ReadingPlan

_SAMPLES = {"row": "each row", "window": "each window of a recording", "file": "each file"}


def read_site(path: Path, reading: Reading, expected: Expected | None = None) -> Samples:
    """Read one site's data, in any form; for a model, as that expects it."""
    return read_layout(path, plan_layout(path, reading, expected), reading, expected)


def read_layout(
    path: Path, layout: Layout, reading: Reading, expected: Expected | None = None
) -> Samples:
    match layout.form:
        case "arrays":
            samples = read_npz(path, reading, expected)
        case "tables":
            samples = read_listings(path, layout.files, reading, expected)
        case "files":
            samples = read_files(path, layout.files, reading, expected)
        case "recordings":
            samples = read_recordings(path, layout.files, reading, expected)
    if not expected or expected.needs_labels:
        samples = with_outcomes(samples, reading)
    return _described(samples, layout)


def _described(samples: Samples, layout: Layout) -> Samples:
    """The samples with the layout at the head of their plan, and a note on each stray file."""
    plan = samples.plan
    if plan.sample:
        setting = "sample" if layout.form in ("tables", "recordings") else ""
        name = _SAMPLES[plan.sample]
        sample = Decision(
            role="sample", name=name, reason=layout.reason, setting=setting, is_column=False
        )
        plan = plan.but(decisions=[sample, *plan.decisions])
    notes = [_left_out(file, layout) for file in layout.strays]
    return replace(samples, plan=plan, problems=samples.problems + notes)


def _left_out(file: Path, layout: Layout) -> Problem:
    what = {"tables": "the table", "recordings": "a recording"}.get(layout.form, "a sample")
    cause = f"it is not {what} and is left out."
    if layout.form == "files" and file.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        hint = "If it holds the labels or the patients, give it both, and set label-column."
        return Problem.doubting(str(file), f"{cause} {hint}")
    return Problem(str(file), cause, fatal=False)


def sites_by_column(
    path: Path, reading: Reading
) -> tuple[dict[str, Callable[[], Samples]], list[Problem]]:
    """A reader for each site that `site-column` names in one sheet, and that sheet's problems."""
    layout = plan_layout(path, reading)
    if layout.form not in ("tables", "recordings") or len(layout.files) > 1:
        raise UserError(f"'site-column' splits one table, and {path} is none. Give its file.")
    sheet = Sheet(layout.files[0], reading, dtype="f4" if layout.form == "tables" else "f8")
    column = ReadingPlan(decisions=plan_roles(sheet.names, reading)).column("site")
    if not column:
        wanted = reading.site_column[0]
        hint = nearest(wanted.casefold(), sheet.names)
        raise UserError(f"{sheet.path} has no column '{wanted}' of sites. Did you mean '{hint}'?")

    def read(rows: Array, name: str) -> Samples:
        part = sheet.take(rows)
        if layout.form == "tables":
            samples = read_listing(part, None)
        else:
            samples = read_recordings(path, layout.files, reading, None, lambda _: part)
        samples = replace(samples, source=f"{sheet.path}, site {name}")
        return _described(with_outcomes(samples, reading), layout)

    names = sheet.words(column).map(lambda text: "".join(parse_labels(text, multi_label=False)))
    readers: dict[str, Callable[[], Samples]] = {}
    spellings: dict[str, str] = {}
    for rows in rows_by(names.codes):
        name = names[rows[0]]
        if not name:
            raise UserError(f"{sheet.where(rows[0])}: its '{column}' is empty. Name its site.")
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise UserError(
                f"{sheet.where(rows[0])}: '{name}' is elsewhere '{other}'. Use one spelling."
            )
        readers[name] = partial(read, rows, name)
    return readers, sheet.problems
