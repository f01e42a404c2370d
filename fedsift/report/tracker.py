"""Sending each round's figures to the TensorBoard folder or MLflow server that the user names."""

import importlib.util
import logging
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsift.common.files import folder_name
from fedsift.config.settings import Config
from fedsift.errors import UserError, nearest

log = logging.getLogger("fedsift")
_PACKAGES = {"tensorboard": "tensorboardX", "mlflow": "mlflow"}
_NOT_METRICS = ("format", "round", "rounds", "seed")
_UNSAFE_IN_NAMES = re.compile(r"[^\w/ -]|(?<=/)/|/$")
"""In a metric's name: unusual characters, and a slash that is doubled or last."""


def check_tracker(setting: str) -> None:
    """Raise UserError unless the `tracker` setting is empty or names one that can be used."""
    if not setting:
        return
    kind, _, location = setting.partition(":")
    if kind not in _PACKAGES:
        hint = nearest(kind, _PACKAGES)
        raise UserError(f"Setting 'tracker' cannot be '{setting}'. Did you mean '{hint}'?")
    if kind == "mlflow" and not (location or os.environ.get("MLFLOW_TRACKING_URI")):
        raise UserError("Setting 'tracker' names no server. Write mlflow:http://HOST:PORT.")
    if not importlib.util.find_spec(_PACKAGES[kind]):
        raise UserError(f"tracker={kind} needs {_PACKAGES[kind]}. Install fedsift[tracking].")


class Tracker:
    """Sends metrics to a sink, which the first report opens. If that fails, the run goes on."""

    def __init__(self, setting: str, out: Path, config: Config) -> None:
        check_tracker(setting)
        self._kind, _, self._location = setting.partition(":")
        self._out = out
        self._config = config
        self._sink: _TensorBoard | _MLflow | None = None

    def report(self, run: str, round: int, entry: Mapping[str, Any]) -> None:
        """Send the numbers in a history entry or a summary. None of them is about a single site."""
        if not self._kind:
            return
        impacts = {f"impact/{name}": value for name, value in entry.get("impact", {}).items()}
        metrics = {
            _UNSAFE_IN_NAMES.sub("_", key): float(value)
            for key, value in {**entry, **impacts}.items()
            if isinstance(value, int | float) and key not in _NOT_METRICS
        }
        try:
            if self._sink is None:
                self._sink = self._open(run)
            self._sink.write(round, metrics)
        except Exception as error:
            log.warning("The tracker failed, and the run goes on without it: %s", error)
            self._kind = ""
            self._sink = None

    def close(self) -> None:
        try:
            if self._sink:
                self._sink.close(finished=(self._out / "summary.json").exists())
        except Exception as error:
            log.warning("The tracker could not be closed: %s", error)

    def _open(self, run: str) -> "_TensorBoard | _MLflow":
        name = f"{self._config['strategy']}-seed-{self._config['seed']}-{run[:6]}"
        if self._kind == "mlflow":
            return _MLflow(self._location, name, run, self._config)
        if self._location:
            return _TensorBoard(Path(self._location).expanduser() / folder_name(name))
        return _TensorBoard(self._out / "tensorboard")


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboardX import FileWriter

        self._writer = FileWriter(str(folder.absolute()))

    def write(self, round: int, metrics: dict[str, float]) -> None:
        from tensorboardX.summary import scalar

        for key, value in metrics.items():
            self._writer.add_summary(scalar(key, value), round)
        self._writer.flush()

    def close(self, finished: bool) -> None:
        self._writer.close()


class _MLflow:
    """Logs to an MLflow run. A resumed run goes on in the same one, which it finds by a tag."""

    def __init__(self, uri: str, name: str, run: str, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient(uri or None)
        experiment_id = self._find_or_create_experiment()
        if earlier_runs := self._client.search_runs([experiment_id], f"tags.fedsift_run = '{run}'"):
            self._run_id = earlier_runs[0].info.run_id
            return
        new_run = self._client.create_run(experiment_id, tags={"fedsift_run": run}, run_name=name)
        self._run_id = new_run.info.run_id
        # The tracker's own address may hold a password.
        params = [Param(key, str(value)) for key, value in config.items() if key != "tracker"]
        self._client.log_batch(self._run_id, params=params)

    def _find_or_create_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fedsift")
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def write(self, round: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now_ms = int(1000 * time.time())
        batch = [Metric(key, value, now_ms, round) for key, value in metrics.items()]
        self._client.log_batch(self._run_id, batch)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._run_id, "FINISHED" if finished else "FAILED")
