import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.support.data import write_signals
from tests.support.runs import cli, meddling, run

pytestmark = pytest.mark.usefixtures("narrow")
CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
SECTIONS = [
    "recall",
    "gain over training alone",
    "Accuracy against bytes",
    "Groups",
    "Who uploaded",
    "Shapley",
    "Confusion",
    "Dropouts",
]
MEASURE = """<script>addEventListener("load", () => {
  const page = document.documentElement;
  document.title = `overflow ${page.scrollWidth - page.clientWidth} height ${page.scrollHeight}`;
})</script>"""


def test_the_report_opens_with_the_answer_and_can_be_rebuilt(capsys, signals):
    done = run(signals)
    page = (done.out / "report.html").read_text()
    assert re.search(rf"<h1>With sift, accuracy is {100 * done.summary['accuracy']:.1f} %", page)
    headings = re.findall(r"<h2>(.*?)</h2>", page)
    assert all(part in heading for part, heading in zip(SECTIONS, headings, strict=True))
    assert not re.search(r"https?:|<script|<link", page)
    (done.out / "report.html").unlink()
    assert cli(capsys, "report", done.out)[0] == 0
    assert (done.out / "report.html").read_text() == page


def test_there_is_a_report_while_the_run_goes_on(signals, tmp_path):
    pages = []

    def look(request, answer):
        if getattr(request, "round", 0) == 1:
            pages.append((tmp_path / "out/report.html").read_text())
        return answer()

    run(signals, out="out", grid=meddling(look))
    assert "has not finished" in pages[0] and 'http-equiv="refresh"' in pages[0]


def chromium(tmp_path, *arguments):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    line = [CHROMIUM, *flags, *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=120, check=True).stdout


def repeat_sites(out, times):
    """Rewrite a run's outputs as if each site had taken part so many times."""

    def copies(names):
        return [f"{name}-{copy}" for name in names for copy in range(times)]

    summary, groups = (json.loads((out / f"{n}.json").read_text()) for n in ("summary", "groups"))
    summary["sites"] = {c: site for name, site in summary["sites"].items() for c in copies([name])}
    summary["groups"] = {m: list(map(copies, each)) for m, each in summary["groups"].items()}
    groups["sites"] *= times
    history = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    for entry in history:
        entry["uploads"] = {m: copies(names) for m, names in entry.get("uploads", {}).items()}
    (out / "summary.json").write_text(json.dumps(summary))
    (out / "groups.json").write_text(json.dumps(groups))
    (out / "history.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in history))


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
@pytest.mark.parametrize(("sites", "times"), [(2, 1), (20, 50)])
def test_the_report_renders_and_stays_short(capsys, tmp_path, sites, times):
    data = write_signals(tmp_path / "data", sites, n=15, gyro=None, odd={"turned": True})
    out = run(data, rounds=1).out
    repeat_sites(out, times)
    assert cli(capsys, "report", out)[0] == 0
    report = out / "report.html"
    assert f" of {sites * times} sites gained" in report.read_text()
    assert report.stat().st_size < 1e6
    measured = tmp_path / "measured.html"
    measured.write_text(re.sub(r"<meta http-equiv=.Content-Sec.*", MEASURE, report.read_text()))
    dom = chromium(tmp_path, "--window-size=600,800", "--dump-dom", measured.as_uri())
    overflow, height = map(int, re.search(r"overflow (\d+) height (\d+)", dom).groups())
    assert overflow == 0 and height < 4000
    chromium(tmp_path, "--window-size=900,3000", "--screenshot=page.png", report.as_uri())
    pixels = np.array(Image.open("page.png").convert("RGB"))
    assert (pixels == (17, 74, 125)).all(axis=2).sum() > 1000  # the heat maps' darkest cells
