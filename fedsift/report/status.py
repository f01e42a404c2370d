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
_SHOWN = 30


def read_status(folder: Path) -> Status:
    def held(name: str) -> Any:
        return files.read_json(folder / name) if (folder / name).exists() else None

    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    running = has(".lock") and files.is_locked(folder)
    model = str(folder / "model") if has("model/model.json") else None
    if has("connection.json", "results.json", "held") or any(folder.glob("runs/*/sent.jsonl")):
        found = {"connection": held("connection.json"), "results": held("results.json")}
        found["privacy"] = held("privacy.json")
        found["held"] = sorted(path.name for path in folder.glob("held/[0-9a-f]*"))
        return {"role": "site", "running": running, "model": model, **found}
    if not has("summary.json", "history.jsonl", "presence.json"):
        raise UserError(f"{folder} is neither a coordinator's --out nor a site's store.")
    run = read_run(folder) if has("summary.json") or read_history(folder) else None
    summary, presence = (run and run.summary) or {}, held("presence.json") or {}
    left_out = summary.get("left_out", presence.get("left_out", []))
    absent = [each["site"] for each in left_out if each["state"] == "awaited"]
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
        "left_out": [each for each in left_out if each["state"] != "awaited"],
        "erasures": [files.read_json(path) for path in sorted(folder.glob("erasures/*.json"))],
    }


def status_text(status: Status) -> str:
    lines = list(_site(status) if status["role"] == "site" else _coordinator(status))
    sites = status.get("sites") and _sites(status["sites"])
    return "\n".join([*map(printable, lines), *(["", sites] if sites else [])])


def erasure_lines(receipt: dict[str, Any]) -> Iterator[str]:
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


def _site(status: Status) -> Iterator[str]:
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
        up, down = size(results["bytes_up"]), size(results["bytes_down"])
        yield f"For that it sent {up} and received {down}."


def _coordinator(status: Status) -> Iterator[str]:
    kind, standing = "A standing federation" if status["standing"] else "A run", status["standing"]
    yield f"{kind}, which is {'running' if status['running'] else 'not running'}."
    yield status["answer"]
    if status["privacy"]:
        yield privacy(status["privacy"])
    for title in ("connected", "awaited"):
        if status[title]:
            yield f"{title.capitalize()}: {some(status[title], _SHOWN)}."
    for modality, sites in standing["next_frame_awaits"].items() if standing else ():
        yield f"The next frame of {modality} awaits a visit from {some(sites)}."
    for each in status["left_out"][:_SHOWN]:
        if each["state"] != "erased" or not status["erasures"]:
            yield f"Site {each['site']} is {each['state']}{each['cause'] and ': '}{each['cause']}."
    for receipt in status["erasures"]:
        yield from erasure_lines(receipt)


def _sites(sites: dict[str, dict[str, Any]]) -> str:
    """Those that have been away longest come first."""
    rows = [["site", "labelled", "accuracy", "gain", "visits", "last visit"]]
    for name in sorted(sites, key=lambda name: sites[name].get("last_visit", ""))[:_SHOWN]:
        site, alone = sites[name], sites[name]["alone_accuracy"]
        gain = "" if alone is None else points(site["accuracy"] - alone)
        visits = [str(site.get(key, "")) for key in ("visits", "last_visit")]
        rows.append([name, str(site["n_train"] or ""), percent(site["accuracy"]), gain, *visits])
    shown = table([row if rows[1][4] else row[:4] for row in rows])
    return shown + f"\nand {len(sites) - _SHOWN} more; --json lists all" * (len(sites) > _SHOWN)
