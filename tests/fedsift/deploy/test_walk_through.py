"""The commands of docs/hospital.md and docs/fleet.md, as a reader would paste them."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fedsift
from fedsift.common import files
from fedsift.deploy.process import free_port
from tests.support.runs import ROOT


def pasted(page):
    """What the page's commands print."""
    shutil.copytree(ROOT / "docs/examples", "docs/examples")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    port = free_port()
    script = "".join(blocks).replace("--host localhost", f"--host 127.0.0.1 --port {port}")
    script = script.replace("fedsift serve", f"fedsift serve --listen 127.0.0.1:{port}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout, done.stderr


def test_a_fleet_goes_from_recordings_to_firmware():
    out, err = pasted("docs/fleet.md")
    assert "Synced: True" in out and "but the window is unfamiliar" in out
    events = [
        pd.read_csv(io.StringIO(text)) for text in re.findall(r"start,end,.*\n(?:\d.*\n)+", out)
    ]
    assert events[0].prediction.tolist() == ["PEN"]
    assert len(events[1]) <= 6  # though the drift hovers at the limit for 200 rows
    assert events[1].loc[1].tolist() == [100, 199, "anomaly"]
    assert "'flow' has jumped" in err and "'temperature' has drifted" in err
    assert float(re.search(r"([\d.]+) % get the same answer", out)[1]) >= 99
    assert len(fedsift.load("fleet-keys/sites/watch-4/store/model").classes) == 7
    assert files.read_json(Path("fleet/summary.json"))["sites"]["watch-4"]["visits"] == 1


def test_a_clinical_study_goes_from_an_export_to_its_figures():
    pasted("docs/hospital.md")
    report = Path("study/out/report.html").read_text()
    for title in (
        "the AUC is",
        "Decision curve",
        "Each site left out",
        "age: 70 or more",
        "creatinine",
    ):
        assert title in report
    assert "Kaplan-Meier" in Path("survival/report.html").read_text()
    assert "For the given model" in Path("validation/report.html").read_text()
    simulated, deployed = (pd.read_csv(f"{out}/effects.csv") for out in ("study/out", "real-run"))
    assert deployed.estimate.tolist() == pytest.approx(simulated.estimate.tolist(), rel=0.1)
    assert 1.04 < deployed.estimate[0] < 1.12  # of a year of age
    assert [*pd.read_csv("survival.csv")] == ["sample", "risk", "survival_365", "survival_730"]
    assert len(pd.read_csv("parts.csv")) == len(pd.read_csv("answers.csv")) == 500
