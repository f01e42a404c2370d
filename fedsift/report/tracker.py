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
_NO_FIGURES = ("format", "round", "rounds", "seed")


def check_tracker(setting: str) -> None:
    kind, _, place = setting.partition(":")
    if setting and kind not in _PACKAGES:
        hint = nearest(kind, _PACKAGES)
        raise UserError(f"Setting 'tracker' cannot be '{setting}'. Did you mean '{hint}'?")
    if kind == "mlflow" and not (place or os.environ.get("MLFLOW_TRACKING_URI")):
        raise UserError("Setting 'tracker' names no server. Write mlflow:http://HOST:PORT.")
    if setting and not importlib.util.find_spec(_PACKAGES[kind]):
        raise UserError(f"tracker={kind} needs {_PACKAGES[kind]}. Install fedsift[tracking].")


class Tracker:
    """It is opened by the first report. If it fails, the run goes on without it."""

    def __init__(self, setting: str, out: Path, config: Config) -> None:
        check_tracker(setting)
        self._kind, _, self._place = setting.partition(":")
        self._out, self._config = out, config
        self._sink: _TensorBoard | _MLflow | None = None

    def report(self, run: str, round: int, entry: Mapping[str, Any]) -> None:
        """The numbers in a history entry or a summary. None of them is about a single site."""
        if not self._kind:
            return
        impacts = {f"impact/{name}": value for name, value in entry.get("impact", {}).items()}
        figures = {
            re.sub(r"[^\w/ -]|(?<=/)/|/$", "_", key): float(value)
            for key, value in {**entry, **impacts}.items()
            if isinstance(value, int | float) and key not in _NO_FIGURES
        }
        try:
            self._sink = self._sink or self._open(run)
            self._sink.write(round, figures)
        except Exception as error:
            log.warning("The tracker failed, and the run goes on without it: %s", error)
            self._kind, self._sink = "", None

    def close(self) -> None:
        try:
            if self._sink:
                self._sink.close(finished=(self._out / "summary.json").exists())
        except Exception as error:
            log.warning("The tracker could not be closed: %s", error)

    def _open(self, run: str) -> "_TensorBoard | _MLflow":
        name = f"{self._config['strategy']}-seed-{self._config['seed']}-{run[:6]}"
        if self._kind == "mlflow":
            return _MLflow(self._place, name, run, self._config)
        shared = Path(self._place).expanduser() / folder_name(name)
        return _TensorBoard(shared if self._place else self._out / "tensorboard")


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboardX import FileWriter

        self._writer = FileWriter(str(folder.absolute()))

    def write(self, round: int, figures: dict[str, float]) -> None:
        from tensorboardX.summary import scalar

        for key, value in figures.items():
            self._writer.add_summary(scalar(key, value), round)
        self._writer.flush()

    def close(self, finished: bool) -> None:
        self._writer.close()


class _MLflow:
    """A resumed run goes on in the same MLflow run, which it finds by a tag."""

    def __init__(self, uri: str, name: str, run: str, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient(uri or None)
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fedsift")
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        earlier = client.search_runs([experiment], f"tags.fedsift_run = '{run}'")
        found = earlier or [client.create_run(experiment, tags={"fedsift_run": run}, run_name=name)]
        self._id = found[0].info.run_id
        if not earlier:  # the tracker's own address may hold a password
            settings = [Param(key, str(v)) for key, v in config.items() if key != "tracker"]
            client.log_batch(self._id, params=settings)

    def write(self, round: int, figures: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(k, v, now, round) for k, v in figures.items()])

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "FAILED")
