"""`report.html`: one file with no scripts and no links out, made from a run's other outputs."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsift.common import files, words
from fedsift.report import charts, comparison, figures, findings, plots, study, verdict
from fedsift.report.outputs import read_run
from fedsift.report.site import site_answer

_templates = Environment(
    loader=PackageLoader("fedsift.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "percent": words.percent,
    "size": words.size,
    "points": words.points,
    "privacy": words.privacy,
    "recalls": verdict.recalls,
}


def write_site_report(store: Path) -> Path:
    """Write the report on a site's own results into its store."""
    results = files.read_json(store / "results.json")
    privacy_file = store / "privacy.json"
    lifetime = files.read_json(privacy_file) if privacy_file.exists() else None
    return _write(store, "site.html", site=results, lifetime=lifetime, answer=site_answer(results))


def write_report(out: Path) -> Path:
    """Write the report on the run or the comparison in an output folder."""
    if (out / "comparison.json").exists():
        return _write(out, "comparison.html", comparison=comparison.read(out))
    run = read_run(out)
    summary = run.summary or {}
    if effects := summary.get("effects"):
        files.write(out / "effects.csv", files.csv_text(findings.effects_sheet(effects)))
    if patients := summary.get("patients"):
        files.write(out / "patients.csv", files.csv_text([patients["header"], *patients["rows"]]))
        _write(out, "patients.html", "patients.html", patients=patients)
    else:  # an erased site may have had the only table
        for name in ("patients.csv", "patients.html"):
            (out / name).unlink(missing_ok=True)
    return _write(out, "run.html", run=run)


def _write(folder: Path, template: str, name: str = "report.html", **variables: object) -> Path:
    path = folder / name
    modules = {"charts": charts, "figures": figures, "plots": plots, "study": study}
    files.write(path, _templates.get_template(template).render(**modules, **variables))
    return path
