"""The sections of a report that a clinical study needs, from a summary or a site's results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedsift.common.words import in_counting_order
from fedsift.report import figures, findings
from fedsift.report.charts import MAX_NAMES, colour
from fedsift.report.figures import TITLES, cell
from fedsift.report.plots import GREY, Line, Plot

Scores = Mapping[str, Any]
Table = list[list[str]]
MOST_CURVES = 60
_BY_SITE = (
    *("alone", "gain", "false_alarms", "faults_found"),
    *("observed_over_expected", "calibration_slope", "bias", "coverage"),
)
_UNCOMPARED = ("event_rate", "observed_over_expected", "brier", "log_loss", "bias", "coverage")
_DIAGONAL = Line([[0, 0], [1, 1]], colour=GREY, kind="dashed")


@dataclass(frozen=True)
class Section:
    title: str
    about: str
    table: Table = field(default_factory=list)
    """With its header."""
    plots: list[Plot] = field(default_factory=list)
    notes: Sequence[str] = ()


def sections(scores: Scores) -> Iterator[Section]:
    every = scores.get("sites", {})
    sites = {name: every[name] for name in in_counting_order(every) if "measures" in every[name]}
    if risk := scores.get("risk"):
        yield _risk(risk, sites)
    if curves := scores.get("kaplan_meier"):
        yield _survival(curves)
    if sites and figures.overall(scores):
        yield _by_site(scores, sites)
    if "elsewhere" in scores:
        yield _elsewhere(scores, sites)
    if "subgroups" in scores:
        yield _subgroups(scores)
    if effects := scores.get("effects"):
        about = (
            "The plain regression on complete rows, with each term adjusted for the others and for"
            " the site. A number's estimate is for one of its own units."
        )
        table = findings.effects_table(effects) if effects["terms"] else []
        yield Section("Effects", about, table, notes=findings.effects_notes(effects))
    if curves := scores.get("curves"):
        about = (
            "Each column in the shared additive model, with the others held still, against its mean"
            " or its commonest category. The 95 % bands are approximate, and a penalty draws the"
            " curves towards no effect. They show association, and not cause."
        )
        plots = [findings.curve_plot(curve) for curve in curves[:MOST_CURVES]]
        yield Section("What the model has learned", about, plots=plots)


def _risk(risk: Scores, sites: Mapping[str, Scores]) -> Section:
    by_site = [site["risk"] for site in sites.values() if "roc" in (site.get("risk") or {})]
    by_site = by_site if len(by_site) > 1 else []

    def faint(key: str) -> list[Line]:
        return [Line([row[:2] for row in site[key]], colour=GREY, kind="faint") for site in by_site]

    highest = min(1.05 * max(max(row) for row in risk["calibration"]), 1)
    decision, rate = risk["decision"], risk["events"] / risk["samples"]
    benefits = [
        Line([[row[0], 0] for row in decision], "treat none", "#1c2430", "dashed"),
        Line([[row[0], row[2]] for row in decision], "treat all", colour(1)),
        Line([row[:2] for row in decision], "by the model"),
    ]
    roc = [_DIAGONAL, *faint("roc"), Line(risk["roc"])]
    calibration = [_DIAGONAL, *faint("calibration"), Line(risk["calibration"], kind="dots")]
    plots = [
        Plot("ROC curve", "1 − specificity", "sensitivity", roc, (0, 1), (0, 1)),
        Plot("Calibration", "predicted risk", "observed", calibration, (0, highest), (0, highest)),
        Plot(
            "Decision curve",
            "threshold of risk",
            "net benefit",
            [*faint("decision"), *benefits],
            y_range=(-0.2 * rate, 1.3 * rate),
        ),
    ]
    about = (
        f"Of {risk['samples']} test samples, {risk['events']} are {risk['event']!r}. The curves are"
        f" from risks in 64 bins.{' Each grey line is a site.' if by_site else ''}"
    )
    return Section(f"The risk of {risk['event']!r}", about, plots=plots)


def _survival(curves: Scores) -> Section:
    def line(rows: list[list[float]], band: bool = True, **style: str) -> Line:
        points: list[list[float]] = [[0, 1, 1, 1], *([time, *rest] for time, _, *rest in rows)]
        return Line([point if band else point[:2] for point in points], **style)

    def plot(title: str, lines: list[Line]) -> Plot:
        lowest = min(value for line in lines for row in line.rows for value in row[1:])
        return Plot(title, "time", "free of the event", lines, y_range=(max(lowest - 0.05, 0), 1))

    sites = [*curves["sites"].values()][:MAX_NAMES]
    faint = [line(rows, band=False, colour=GREY, kind="faint") for rows in sites]
    plots = [plot("All sites", [*faint, line(curves["all"])])]
    for column in dict.fromkeys(group["column"] for group in curves["subgroups"]):
        groups = [group for group in curves["subgroups"] if group["column"] == column]
        lines = [
            line(group["curve"], name=group["level"], colour=colour(index))
            for index, group in enumerate(groups)
        ]
        plots.append(plot(column, lines))
    table = [["time", "at risk since the time before", "free of the event"]]
    for time, at_risk, value, low, high in curves["all"]:
        table.append(
            [f"{time:g}", f"{at_risk:.0f}", cell({"value": value, "low": low, "high": high})]
        )
    about = (
        "Of the training samples, on a coarse grid, with 95 % bands. A site spreads small counts"
        f" over neighbouring times.{' Each grey line is a site.' if faint else ''}"
    )
    return Section("Kaplan-Meier curves", about, table, plots)


def _table(first: str, rows: Sequence[tuple[str, Scores]], names: Sequence[str]) -> Table:
    """The main measure, and those of `names` that any row has."""
    shown = [name for name in names if any(row.get(name) for _, row in rows)]
    main = figures.main_of(rows[0][1])
    if any(row[main] for _, row in rows) or not shown:
        shown.insert(0, main)
    table = [[first, "n", *(TITLES[name] for name in shown)]]
    for title, row in rows:
        cells = [figures.named_cell(row, name) for name in shown]
        table.append([title, str(row["samples"]), *cells])
    return table


def _by_site(scores: Scores, sites: Mapping[str, Scores]) -> Section:
    rows = []
    for name, site in [*sites.items()][:500]:
        slope = (site.get("risk") or {}).get("calibration_slope")
        rows.append((name, site["measures"] | {"calibration_slope": slope}))
    about = "On its test samples, with 95 % intervals. A site with under five sends none."
    return Section("Each site", about, _table("site", rows, _BY_SITE))


def _elsewhere(scores: Scores, sites: Mapping[str, Scores]) -> Section:
    rows = [(name, site["elsewhere"]) for name, site in sites.items() if "elsewhere" in site]
    title = "all sites" if "sites" in scores else "this site"
    about = (
        "What a new site could expect. Each is scored with the model of the other sites' sums,"
        " which is one step from the shared one, and is not fitted to it. Pairs are within a site."
    )
    table = _table("left out", [(title, scores["elsewhere"]), *rows[:500]], _UNCOMPARED[1:])
    return Section("Each site left out in turn", about, table)


def _subgroups(scores: Scores) -> Section:
    rows = [(f"{group['column']}: {group['level']}", group) for group in scores["subgroups"]]
    about = (
        "On the test samples, with pairs within a site. A site holds back a subgroup of under ten"
        " patients, so the counts may not add up."
    )
    return Section(
        "Subgroups", about, _table("", [("all", scores["measures"]), *rows], _UNCOMPARED)
    )
