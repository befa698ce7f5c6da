"""Runs one host's ranks under torch's elastic agent, which meets other hosts and restarts.

torch's own `LocalElasticAgent` kills ranks 30 seconds after a signal, however long their save
takes, restarts a run that was stopped on purpose, and leaves orphans when it is killed.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from truestep.distributed.control import EXIT_CODES
from truestep.distributed.signals import STOP_SIGNALS
from truestep.utils.messages import warn

USAGE_ERROR = 2
STOPPED = set(EXIT_CODES.values())

# How long the other ranks may outlive the first that fails, or the first that stops in good order.
_SECONDS_AFTER_FAILURE = 8
_SECONDS_AFTER_STOP = 600


class Agent(SimpleElasticAgent):
    """Runs `python *argv` as each of this host's ranks."""

    def __init__(
        self,
        argv: Sequence[str],
        meeting: StaticTCPRendezvous,
        nproc: int,
        max_restarts: int,
        shared_files: Sequence[int] = (),
    ) -> None:
        spec = WorkerSpec(
            role="trainer",
            local_world_size=nproc,
            rdzv_handler=meeting,
            entrypoint=sys.executable,
            args=tuple(argv),
            max_restarts=max_restarts,
        )
        super().__init__(spec)
        self.exit_code = 0
        self._shared_files = shared_files
        self._run_id = uuid.uuid4().hex[:12]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._handlers = ExitStack()
        self._signalled = False

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.exit_code, self._deadline = 0, float("inf")
        for worker in worker_group.workers:
            self._processes[worker.global_rank] = subprocess.Popen(
                [sys.executable, *worker_group.spec.args],
                env=os.environ | self._variables(worker, worker_group),
                pass_fds=self._shared_files,
                preexec_fn=_die_with_parent(),
            )
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                previous = signal.signal(number, self._forward)
                self._handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        return {w.local_rank: self._processes[w.global_rank].pid for w in worker_group.workers}

    def _variables(self, worker: Worker, group: WorkerGroup) -> dict[str, str]:
        values = {
            "RANK": worker.global_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_RANK": worker.local_rank,
            "LOCAL_WORLD_SIZE": group.spec.local_world_size,
            "GROUP_RANK": group.group_rank,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RUN_ID": self._run_id,
            "TORCHELASTIC_MAX_RESTARTS": group.spec.max_restarts,
            "TORCHELASTIC_RESTART_COUNT": group.spec.max_restarts - self._remaining_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        return {name: str(value) for name, value in values.items()}

    def _forward(self, number: int, _: object) -> None:
        self._signalled = True
        for process in self._processes.values():
            process.send_signal(number)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        codes = {rank: process.poll() for rank, process in self._processes.items()}
        failed = {rank: code for rank, code in codes.items() if code}
        if failed and not self.exit_code:
            # 1 is also the code of a rank that has only lost the one at fault.
            self._note_failure(*max(failed.items(), key=lambda item: item[1] != 1))
        if None in codes.values() and time.monotonic() < self._deadline:
            return RunResult(WorkerState.HEALTHY)
        if not failed:
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(codes))
        if self._signalled or not {USAGE_ERROR, *STOPPED}.isdisjoint(failed.values()):
            self._remaining_restarts = 0
        if self._remaining_restarts:
            allowed = worker_group.spec.max_restarts
            attempt = allowed - self._remaining_restarts + 1
            warn(f"Restarting the ranks ({attempt} of {allowed}).", any_rank=True)
        return RunResult(WorkerState.FAILED)

    def _note_failure(self, rank: int, code: int) -> None:
        self.exit_code = code if code > 0 else 128 - code
        seconds = _SECONDS_AFTER_STOP if code in STOPPED else _SECONDS_AFTER_FAILURE
        self._deadline = time.monotonic() + seconds
        if code < 0 and not self._signalled:
            hint = " The host may have run out of memory." if code == -signal.SIGKILL else ""
            warn(f"Rank {rank} was ended by {signal.Signals(-code).name}.{hint}", any_rank=True)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        self._handlers.close()
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()


def _die_with_parent() -> Callable[[], int] | None:
    """On Linux, a call that has the kernel kill its caller when the parent dies."""
    if sys.platform != "linux":
        return None
    set_parent_death_signal = 1
    return partial(ctypes.CDLL(None).prctl, set_parent_death_signal, int(signal.SIGKILL))
