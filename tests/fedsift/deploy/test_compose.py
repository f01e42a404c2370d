"""The compose demo on a real engine."""

import json
import os
import secrets
import subprocess

import pytest

import docker
from tests.support.processes import until
from tests.support.runs import ROOT


@pytest.fixture
def engine():
    try:
        client = docker.from_env()
        client.ping()
    except (docker.errors.DockerException, OSError):
        pytest.skip("no Docker engine answers here")
    return client


@pytest.mark.parametrize(
    ("strategy", "kills"),
    [("", False), ("", True), ("fmcl-mfedmc", False)],
    ids=["undisturbed", "site and coordinator killed", "both papers"],
)
def test_the_demo_reaches_its_report(engine, tmp_path, strategy, kills):
    project, out = f"fedsift-test-{secrets.token_hex(3)}", tmp_path / "out"
    rounds = 10 if strategy else 4

    def compose(*arguments):
        environment = os.environ | {
            "OUT_DIR": str(out),
            "ROUNDS": str(rounds),
            "STRATEGY": strategy,
        }
        subprocess.run(
            ["docker", "compose", "-p", project, *arguments], cwd=ROOT, env=environment, check=True
        )

    def container(service):
        return engine.containers.get(f"{project}-{service}-1")

    try:
        compose("up", "--build", "--detach")
        for round, service in [(1, "subject-06-left"), (2, "coordinator")] * kills:
            until(lambda: f"round {round}/4".encode() in container("coordinator").logs(), 600)  # noqa: B023
            container(service).kill()
            container(service).wait()
            container(service).start()
        until(lambda: container("subject-05-left").health == "healthy", 300)
        assert container("subject-05-left").exec_run("id -u").output.strip() == b"10001"
        assert container("coordinator").wait(timeout=900)["StatusCode"] == 0
    finally:
        compose("logs", "--tail", "15")
        compose("down", "--volumes")
    summary = json.loads((out / "summary.json").read_text())
    assert [site["accuracy"] is not None for site in summary["sites"].values()] == [True] * 6
    assert summary["accuracy"] > summary["alone_accuracy"] + (0 if strategy else 0.15)
    assert f"With {strategy or 'sift'}" in (out / "report.html").read_text()
