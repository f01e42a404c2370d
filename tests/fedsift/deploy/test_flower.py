"""The same two apps under `flwr run`: on Ray, and on stock SuperNodes over gRPC."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest
from flwr.cli.build import build_fab_from_disk

from fedsift.deploy.process import free_port
from fedsift.errors import UserError
from tests.support.data import write_signals
from tests.support.processes import Processes
from tests.support.runs import ROOT, Outputs, cli, run

NOT_THE_DEMO = {"classes-per-site": "all", "prior": "local"}


def bundled(folder):
    return sorted(zipfile.ZipFile(io.BytesIO(build_fab_from_disk(folder))).namelist())


def test_a_bundle_has_none_of_our_code_and_nothing_private(capsys, two_sites):
    assert bundled(ROOT) == [".info/CONTENT", "LICENSE", "pyproject.toml"]
    cli(capsys, "init", "study", "--data", two_sites)
    cli(capsys, "run", "study", "--rounds", 0)
    assert Path("study/out/summary.json").exists()
    assert bundled(Path("study")) == [".info/CONTENT", "custom.py", "pyproject.toml"]


def test_a_wrong_node_count_names_the_flag_to_use(signals):
    with pytest.raises(UserError, match='--federation-config "num-supernodes=4"'):
        run(signals, owners=[{"num-partitions": 10}])


def test_stock_supernodes_give_the_result_of_one_process(tmp_path):
    data = write_signals(tmp_path / "data", 2)
    with Processes(tmp_path) as processes:
        fleet = processes.superlink()
        for site in data.iterdir():
            config = f'data="{site}" store="{tmp_path / site.stem}"'
            processes.start(
                "flower-supernode",
                "--insecure",
                "--superlink",
                fleet,
                "--port",
                free_port(),
                "--node-config",
                config,
            )
        settings = {"rounds": 1, "sites": 2}
        # The study's `data` is still the demo's: a deployed site reads only its own.
        processes.flwr_run(ROOT, settings | NOT_THE_DEMO | {"out": str(tmp_path / "out")})
    assert Outputs(tmp_path / "out").summary == run(data, settings).summary
    assert (tmp_path / "s1" / "model" / "model.json").exists()


def test_ray_runs_a_studys_own_strategy_and_its_own_server_app(capsys, tmp_path, signals):
    shutil.copytree(ROOT / "docs/examples", "study")
    assert cli(capsys, "init", "study", "--data", signals, "--strategy", "needy:Needy")[0] == 0
    assert cli(capsys, "run", "study", "--rounds", 2, "--out", "embedded")[0] == 0
    nodes = ["--federation-config", "num-supernodes=4 client-resources-num-cpus=1"]
    with Processes(tmp_path) as processes:
        processes.superlink("--simulation")
        processes.flwr_run("study", {"rounds": 2}, *nodes)
        assert Outputs(Path("study/out")).summary == Outputs(Path("embedded")).summary

        project = Path("study/pyproject.toml")
        project.write_text(project.read_text().replace("server_app:app", "own_server:app"))
        log = processes.flwr_run("study", {"rounds": 2, "out": str(tmp_path / "own")}, *nodes)
    assert Outputs(tmp_path / "own").summary == run(signals).summary
    assert "After 2 rounds, accuracy is" in log
