"""Where a coordinator or a site stands, from the files in its folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedsift.common import files
from fedsift.common.words import percent, points, printable, privacy, size, some, table
from fedsift.errors import UserError
from fedsift.report.outputs import read_history, read_run
from fedsift.report.site import site_answer

Status = dict[str, Any]
_MAX_SITES = 30
"""The most sites that a list in the text names."""


def read_status(folder: Path) -> Status:
    """The status of a site's store or a coordinator's output folder, as `--json` prints it."""
    running = _has_any(folder, ".lock") and files.is_locked(folder)
    model = str(folder / "model") if _has_any(folder, "model/model.json") else None
    has_replied = any(folder.glob("runs/*/sent.jsonl"))
    if has_replied or _has_any(folder, "connection.json", "results.json", "held"):
        return {
            "role": "site",
            "running": running,
            "model": model,
            "connection": _read_if_present(folder / "connection.json"),
            "results": _read_if_present(folder / "results.json"),
            "privacy": _read_if_present(folder / "privacy.json"),
            "held": sorted(path.name for path in folder.glob("held/[0-9a-f]*")),
        }
    if not _has_any(folder, "summary.json", "history.jsonl", "presence.json"):
        raise UserError(f"{folder} is neither a coordinator's --out nor a site's store.")
    run = read_run(folder) if _has_any(folder, "summary.json") or read_history(folder) else None
    summary = run.summary if run and run.summary else {}
    presence = _read_if_present(folder / "presence.json") or {}
    left_out = summary.get("left_out", presence.get("left_out", []))
    absent = [entry["site"] for entry in left_out if entry["state"] == "awaited"]
    return {
        "role": "coordinator",
        "running": running,
        "model": model,
        "answer": run.answer() if run else "The run has not begun.",
        "standing": summary.get("standing"),
        "privacy": summary.get("privacy"),
        "connected": presence.get("connected", []) if running else [],
        "awaited": presence.get("awaited", absent) if running else absent,
        "sites": summary.get("sites", {}),
        "left_out": [entry for entry in left_out if entry["state"] != "awaited" or entry["cause"]],
        "notes": summary.get("notes", []),
        "erasures": [files.read_json(path) for path in sorted(folder.glob("erasures/*.json"))],
    }


def _has_any(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _read_if_present(path: Path) -> dict[str, Any] | None:
    return files.read_json(path) if path.exists() else None


def status_text(status: Status) -> str:
    """Format what `read_status` gave for a terminal."""
    lines = _site_lines(status) if status["role"] == "site" else _coordinator_lines(status)
    text = "\n".join(map(printable, lines))
    if status.get("sites"):
        text += f"\n\n{_site_table(status['sites'])}"
    return text


def erasure_lines(receipt: dict[str, Any]) -> Iterator[str]:
    """Describe an erasure's receipt: what is gone, and what waits for other sites' visits."""
    yield (
        f"Site {receipt['site']} is erased: its sums and names left the coordinator's files and the"
        f" shared model at {receipt['sums_removed']}."
    )
    if sites := receipt["models_with_its_sums"]:
        yield f"Its sums leave these sites' models at their next visit: {some(sites)}."
    if not receipt["scales_replaced"]:
        yield (
            "The shared scales, in which its means and variances are pooled, are replaced once the"
            " other sites have visited, and in 28 days at the latest."
        )
    elif sites := receipt["models_with_old_scales"]:
        yield f"The old scales leave these sites' models at their next visit: {some(sites)}."


def _site_lines(status: Status) -> Iterator[str]:
    yield f"A site's store. `fedsift join` is {'running' if status['running'] else 'not running'}."
    if last := status["connection"]:
        yield f"{last['name']}, calling {last['coordinator']}, at {last['time']}: {last['state']}"
    yield f"The model is in {status['model']}." if status["model"] else "There is no model yet."
    for study in status["held"]:
        yield f"The study {study} waits for approval. `fedsift preview` shows the latest."
    if spent := status["privacy"]:
        limit = f" of {spent['limit']:g}" if spent["limit"] else ""
        yield f"Over all runs and visits it has spent epsilon {spent['epsilon']:.3g}{limit}."
    if results := status["results"]:
        yield f"At {results['time']}: {site_answer(results)}"
        sent, received = size(results["bytes_up"]), size(results["bytes_down"])
        yield f"For that it sent {sent} and received {received}."
        yield from (f"Note: {note}." for note in results.get("notes", []))


def _coordinator_lines(status: Status) -> Iterator[str]:
    standing = status["standing"]
    kind = "A standing federation" if standing else "A run"
    yield f"{kind}, which is {'running' if status['running'] else 'not running'}."
    yield status["answer"]
    if status["privacy"]:
        yield privacy(status["privacy"])
    for title in ("connected", "awaited"):
        if status[title]:
            yield f"{title.capitalize()}: {some(status[title], _MAX_SITES)}."
    if standing:
        for modality, sites in standing["next_frame_awaits"].items():
            yield f"The next frame of {modality} awaits a visit from {some(sites)}."
    for entry in status["left_out"][:_MAX_SITES]:
        if entry["state"] == "erased" and status["erasures"]:
            continue  # its receipt says more
        cause = f": {entry['cause']}" if entry["cause"] else ""
        yield f"Site {entry['site']} is {entry['state']}{cause}."
    for note in status["notes"][:_MAX_SITES]:
        yield f"Note: site {note['site']}: {note['note']}."
    for receipt in status["erasures"]:
        yield from erasure_lines(receipt)


def _site_table(sites: dict[str, dict[str, Any]]) -> str:
    """Tabulate the sites. Where they make visits, those that have been away longest come first."""
    names = sorted(sites, key=lambda name: sites[name].get("last_visit", ""))
    has_visits = "visits" in sites[names[0]]
    header = ["site", "labelled", "accuracy", "gain"]
    if has_visits:
        header += ["visits", "last visit"]
    rows = [header]
    for name in names[:_MAX_SITES]:
        site = sites[name]
        alone = site["alone_accuracy"]
        gain = "" if alone is None else points(site["accuracy"] - alone)
        row = [name, str(site["n_train"] or ""), percent(site["accuracy"]), gain]
        if has_visits:
            row += [str(site.get("visits", "")), str(site.get("last_visit", ""))]
        rows.append(row)
    text = table(rows)
    if len(sites) > _MAX_SITES:
        text += f"\nand {len(sites) - _MAX_SITES} more; --json lists all"
    return text
