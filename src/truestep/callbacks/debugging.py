"""The callbacks behind the `debug` settings."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.profiler import profile, record_function

from truestep.callbacks.base import Callback
from truestep.config import DebugConfig
from truestep.errors import UsageError, require
from truestep.utils.filesystems import locate
from truestep.utils.messages import say, warn

if TYPE_CHECKING:
    from truestep.trainer import Trainer


def debug_callbacks(settings: DebugConfig) -> list[Callback]:
    callbacks: list[Callback] = []
    if settings.debugger_rank is not None:
        callbacks.append(Debugger(settings.debugger_rank, settings.debugger_port))
    if settings.anomaly:
        callbacks.append(AnomalyDetection())
    if settings.profile_steps:
        callbacks.append(Profiler(settings.profile_skip, settings.profile_steps))
    return callbacks


class Profiler(Callback):
    """Waits for `skip` steps, and then records `steps` steps in a trace for each rank."""

    passive = True

    def __init__(self, skip: int, steps: int) -> None:
        self._skip = skip
        self._steps = steps
        self._profile: profile | None = None
        self._phase: Any = None

    def on_fit_start(self, trainer: "Trainer") -> None:
        self._first_step = trainer.step + self._skip
        self._start_or_stop(trainer)

    def on_step_start(self, trainer: "Trainer") -> None:
        self._enter(None)

    def on_backward_start(self, trainer: "Trainer") -> None:
        self._enter("forward+backward")

    def on_backward_end(self, trainer: "Trainer") -> None:
        self._enter("update")

    def on_update_end(self, trainer: "Trainer") -> None:
        self._enter(None)

    def on_step_end(self, trainer: "Trainer") -> None:
        self._start_or_stop(trainer)

    def on_validation_start(self, trainer: "Trainer") -> None:
        self._enter("validation")

    def on_validation_end(self, trainer: "Trainer") -> None:
        self._enter("data")

    def on_save_start(self, trainer: "Trainer") -> None:
        self._enter("saving")

    def on_save_end(self, trainer: "Trainer") -> None:
        self._enter("data")

    def on_fit_end(self, trainer: "Trainer") -> None:
        if trainer.step <= self._first_step:
            warn(
                f"Nothing was profiled: the run ended within debug.profile_skip={self._skip} steps."
            )

    def teardown(self, trainer: "Trainer") -> None:
        self._finish(trainer)

    def _start_or_stop(self, trainer: "Trainer") -> None:
        if trainer.step == self._first_step:
            self._profile = profile(record_shapes=True, acc_events=True)
            self._profile.start()
        elif trainer.step == self._first_step + self._steps:
            self._finish(trainer)
        self._enter("data")

    def _enter(self, phase: str | None) -> None:
        if self._phase is not None:
            self._phase.__exit__(None, None, None)
            self._phase = None
        if self._profile is not None and phase is not None:
            self._phase = record_function(phase).__enter__()

    def _finish(self, trainer: "Trainer") -> None:
        self._enter(None)
        recording, self._profile = self._profile, None
        if recording is None:
            return
        recording.stop()
        if trainer.step == self._first_step:
            return
        folder = f"{trainer.folder.url}/profile"
        name = f"step_{self._first_step + 1:06}_rank_{trainer.ranks.rank}.json"
        with tempfile.TemporaryDirectory() as scratch:
            recording.export_chrome_trace(str(trace := Path(scratch, name)))
            files, path = locate(folder)
            files.makedirs(path, exist_ok=True)
            with trace.open("rb") as source, files.open(f"{path}/{name}", "wb") as target:
                shutil.copyfileobj(source, target)
        say(f"Profiled steps {self._first_step + 1} to {trainer.step}. Traces are in {folder}")


class AnomalyDetection(Callback):
    """Raises on a NaN in the backward pass, and shows the forward operation that led to it."""

    passive = True

    def setup(self, trainer: "Trainer") -> None:
        self._before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    def on_backward_start(self, trainer: "Trainer") -> None:
        torch.set_anomaly_enabled(True, True)

    def on_backward_end(self, trainer: "Trainer") -> None:
        torch.set_anomaly_enabled(*self._before)

    teardown = on_backward_end


class Debugger(Callback):
    """One rank waits for a debugger before the first step, and the others wait for that rank."""

    passive = True

    def __init__(self, rank: int, port: int) -> None:
        self._debugpy = require("debugpy", "debug")
        self._rank = rank
        self._port = port

    def on_fit_start(self, trainer: "Trainer") -> None:
        ranks = trainer.ranks
        if self._rank >= ranks.size:
            raise UsageError(
                f"debug.debugger_rank is {self._rank}, but the last rank is {ranks.size - 1}."
            )
        with trainer.watchdog.patient("waiting for a debugger"):
            ranks.run_on_all(self._wait if ranks.rank == self._rank else lambda: None)

    def _wait(self) -> None:
        if self._debugpy.is_client_connected():
            return
        # Listen only on localhost, since whoever connects can run any code.
        address = ("127.0.0.1", self._port)
        try:
            self._debugpy.listen(address)
        except RuntimeError as error:
            raise UsageError(
                f"Cannot listen for a debugger on port {self._port}: {error}. "
                "Choose another debug.debugger_port."
            ) from None
        warn(f"Rank {self._rank} waits for a debugger at {address[0]}:{self._port}.", any_rank=True)
        self._debugpy.wait_for_client()
