"""A run's log, driven by hand."""

from pathlib import Path

import torch

from truestep.checkpoint.run_dir import RunDirectory
from truestep.config import Config
from truestep.distributed.group import Group
from truestep.metrics.logger import MetricLogger


class Log(MetricLogger):
    def close(self, status):
        self.status = status
        super().close()


def open_log(folder="run", *, state=None, step=0, config=None, total=None, **settings):
    Path(folder).mkdir(parents=True, exist_ok=True)
    run_dir, settings = RunDirectory(folder, Group()), Config(log={"progress": False, **settings})
    log = Log(settings, Group(), torch.device("cpu"), run_dir, on_run_dir_lost=None)
    log.start(config or {"model": {"width": 8}}, step, total, state)
    return log


def write_steps(log, steps):
    for step in steps:
        log.write(step, {"train/loss": 1 / step})
