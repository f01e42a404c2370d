"""`report.html`: one file with no scripts and no links out, made from a run's other outputs."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsift.common import files, words
from fedsift.report import charts, comparison, verdict
from fedsift.report.outputs import read_run
from fedsift.report.site import site_answer

_pages = Environment(
    loader=PackageLoader("fedsift.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_pages.filters |= {
    "percent": words.percent,
    "size": words.size,
    "points": words.points,
    "privacy": words.privacy,
    "recalls": verdict.recalls,
}


def write_site_report(store: Path) -> Path:
    results = files.read_json(store / "results.json")
    results["lifetime"] = (store / "privacy.json").exists() and files.read_json(
        store / "privacy.json"
    )
    page = _pages.get_template("site.html")
    files.write(
        store / "report.html", page.render(site=results, answer=site_answer(results), charts=charts)
    )
    return store / "report.html"


def write_report(out: Path) -> Path:
    if (out / "comparison.json").exists():
        page = _pages.get_template("comparison.html").render(it=comparison.read(out), charts=charts)
    else:
        page = _pages.get_template("run.html").render(run=read_run(out), charts=charts)
    files.write(out / "report.html", page)
    return out / "report.html"
