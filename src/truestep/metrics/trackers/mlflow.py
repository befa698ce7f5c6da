"""MLflow, at the server or store that `MLFLOW_TRACKING_URI` names."""

import os
import re
from typing import Any

from truestep.errors import require
from truestep.metrics import records
from truestep.metrics.media import Image, Table, Text, Value
from truestep.metrics.redaction import flatten
from truestep.metrics.trackers.base import Run, Status, Tracker, to_pillow

_ID_TAG = "truestep.id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MAX_NAME, _MAX_PARAMETER = 240, 6000


class MLflow(Tracker):
    def __init__(self) -> None:
        # Turn off MLflow's retry jitter and telemetry. Both draw from the global `random` in this
        # tracker's thread, which would change the random numbers that training gets.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = require("mlflow", "mlflow")
        self._entities = require("mlflow.entities", "mlflow")
        self._pending: list[Any] = []
        # Look up any run that the user's script opened. MLflow's active run is thread-local, so
        # `start` cannot see it from the tracker's thread.
        self._user_run = self._mlflow.active_run()

    def start(self, run: Run) -> None:
        self._client = self._mlflow.MlflowClient()
        found = self._user_run or self._find_or_create(run)
        self._id = found.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        data = self._client.get_run(self._id).data
        self._last_steps = {metric.key: metric.step for metric in data.to_proto().metrics}
        settings = {
            _name(key): str(value)[:_MAX_PARAMETER] for key, value in flatten(run.config).items()
        }
        # MLflow does not let a parameter change, so a changed setting becomes a tag.
        new = [
            self._entities.Param(*item) for item in settings.items() if item[0] not in data.params
        ]
        changed = [
            self._entities.RunTag(f"changed.{key}", value)
            for key, value in settings.items()
            if data.params.get(key, value) != value or f"changed.{key}" in data.tags
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def resume(self, sent: dict[str, int]) -> dict[str, int]:
        # Drop the metrics that the server has from `sent`: `log` filters those by the server's
        # steps, which are exact even after a kill. Media stay, since the server does not list them
        # by step.
        return {name: step for name, step in sent.items() if _name(name) not in self._last_steps}

    def log(self, step: int, values: dict[str, Value]) -> None:
        media = {name: x for name, x in values.items() if isinstance(x, Text | Image | Table)}
        for name, value in values.items():
            if name not in media and step > self._last_steps.get(key := _name(name), -1):
                self._pending.append(self._entities.Metric(key, value, int(self.time * 1000), step))
        # Upload media last, so that a failed upload does not lose any metric.
        for name, value in media.items():
            self._log_artifact(_name(name), step, value)

    def flush(self) -> None:
        self._client.log_batch(self._id, metrics=self._pending, synchronous=True)
        self._pending = []

    def finish(self, status: Status) -> None:
        if self._user_run is None:
            self._client.set_terminated(self._id, _STATUS[status])

    def _find_or_create(self, run: Run) -> Any:
        client, project = self._client, run.project_or("MLFLOW_EXPERIMENT_NAME")
        if client.get_experiment_by_name(project) is None:
            try:
                client.create_experiment(project)
            except self._mlflow.MlflowException as error:
                # Another job of a sweep may have just created the experiment.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = client.get_experiment_by_name(project).experiment_id
        if found := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'"):
            return found[0]
        return client.create_run(experiment, run_name=run.name, tags={_ID_TAG: run.id})

    def _log_artifact(self, name: str, step: int, value: Text | Image | Table) -> None:
        path = f"{name}/step_{step:06}"
        if isinstance(value, Text):
            self._client.log_text(self._id, value.text, f"{path}.txt")
        elif isinstance(value, Table):
            table = {"columns": value.columns, "data": records.strict(value.rows)}
            self._client.log_dict(self._id, table, f"{path}.json")
        else:
            self._client.log_image(self._id, to_pillow(value, "mlflow"), f"{path}.png")


def _name(name: str) -> str:
    """Turn a name into a plain relative path. MLflow rejects a whole batch over one bad name."""
    name = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:_MAX_NAME]
    return "/".join(part.strip(". ") or "_" for part in name.split("/"))
