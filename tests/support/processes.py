"""Real processes, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fedsift.deploy.process import free_port

BIN = Path(sys.executable).parent


def until(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.1)
    return found


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Processes:
    def __init__(self, folder):
        self.folder, self.started = folder, []
        home = folder / "home"
        home.mkdir()
        # Without this file, Ray asks cloud metadata addresses what machine it is on.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.environment = os.environ | {
            "HOME": str(home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            if process.poll() is None:
                kill_tree(process)
            print(process.args, process.log.read_text()[-3000:], sep="\n")

    def start(self, command, *arguments):
        log = self.folder / f"process-{len(self.started)}.log"
        with log.open("w") as file:
            line = [BIN / command, *map(str, arguments)]
            process = subprocess.Popen(line, stdout=file, stderr=file, env=self.environment)
        process.log = log
        self.started.append(process)
        return process

    def superlink(self, *arguments):
        """Start one, name it `here`, and return its Fleet address."""
        fleet, port = f"127.0.0.1:{free_port()}", free_port()
        self.start(
            "flower-superlink",
            "--insecure",
            "--fleet-api-address",
            fleet,
            "--port",
            port,
            *arguments,
        )
        config = Path(self.environment["FLWR_HOME"]) / "config.toml"
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(
            f'[superlink]\ndefault = "here"\n[superlink.here]\n'
            f'address = "127.0.0.1:{port}"\ninsecure = true\n'
        )
        until(lambda: listening(port))
        return fleet

    def flwr_run(self, study, settings, *arguments):
        """The run's log. `flwr run` exits 0 even if the run fails."""
        config = " ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
        process = self.start(
            "flwr", "run", study, "here", "--stream", "--run-config", config, *arguments
        )
        assert process.wait(400) == 0
        return process.log.read_text()
