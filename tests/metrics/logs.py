"""A run's log, driven by hand."""

from pathlib import Path

from truestep.config import LogConfig
from truestep.metrics.run_log import RunLog


def open_log(folder="run", *, state=None, step=0, config=None, total=None, **settings):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    log = RunLog(folder, folder.name, LogConfig(**{"progress": False, **settings}))
    log.start(config or {"model": {"width": 8}}, step, total, state)
    return log


def write_steps(log, steps):
    for step in steps:
        log.write(step, {"train/loss": 1 / step})
