"""The same two apps under `flwr run`: on Ray, and on stock SuperNodes over gRPC."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest
from flwr.cli.build import build_fab_from_disk

from fedsift.deploy.process import free_port
from fedsift.errors import UserError
from fedsift.protocol import Collect, Uploads
from fedsift.storage.models import open_model
from tests.support.data import write_signals
from tests.support.deployed import tap
from tests.support.processes import Processes
from tests.support.runs import ROOT, Outputs, cli, meddling, run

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


def test_stock_supernodes_send_only_what_is_chosen_and_give_the_result_of_one_process(tmp_path):
    data = write_signals(tmp_path / "data", 2)
    settings = {"strategy": "fmcl-mfedmc", "rounds": 1, "sites": 2, "fmcl.k": 2}
    with Processes(tmp_path) as processes:
        fleet_port = int(processes.superlink().rpartition(":")[2])
        with tap(fleet_port) as (address, streams):
            for site in data.iterdir():
                node = f'--node-config=data="{site}" store="{tmp_path / site.stem}"'
                connection = ["--insecure", "--superlink", address, "--port", free_port()]
                processes.start("flower-supernode", *connection, node)
            # The study's `data` is still the demo's: a deployed site reads only its own.
            processes.flwr_run(ROOT, settings | NOT_THE_DEMO | {"out": str(tmp_path / "out")})
    done = Outputs(tmp_path / "out")
    assert done.summary == run(data, settings).summary

    def travelled(blob):
        """By its pieces, since a frame of HTTP/2 may end within it."""
        pieces = [blob[start : start + 24] for start in range(0, len(blob) - 24, 24)]
        return sum(any(piece in stream for stream in streams) for piece in pieces) > len(pieces) / 2

    ((modality, (site,)),) = done.history[1]["uploads"].items()
    updates = every_update(data, settings)
    assert len(updates) == 4
    assert [key for key, blob in updates.items() if travelled(blob)] == [(site, modality)]
    assert done.bytes("up", purpose="encoder") == len(updates[site, modality])
    for name in ("s0", "s1"):
        assert not travelled(open_model(tmp_path / name / "model").fusion.weights.tobytes())
        # What a site tells after its signature has room for a few scores, and no more.
        assert done.bytes("up", site=name, round=1) < len(updates[site, modality]) + 250


def every_update(data, settings):
    """By site and modality, what the first round's upload would be if it were chosen."""
    replies = []

    def listen(request, answer):
        blob = answer()
        if isinstance(request, Collect):
            replies.append(Uploads.unpack(blob))
        return blob

    run(data, settings | {"mfedmc.gamma": 2, "mfedmc.delta": 1}, grid=meddling(listen))
    by_site = zip(["s0", "s1"], replies, strict=True)
    return {(site, name): blob for site, reply in by_site for name, blob in reply.updates.items()}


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
