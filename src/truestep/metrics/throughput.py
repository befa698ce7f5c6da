"""How fast a run goes, and where its time went."""

import resource
import sys
import time
from pathlib import Path
from typing import Literal

import torch

from truestep.config import Config, LogConfig
from truestep.metrics.formatting import duration
from truestep.metrics.records import read_events

Phase = Literal["data", "compute", "validation", "saving"]

# The makers' dense 16-bit TFLOPs a second. The first name found in the device's own counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100": 125,
    "T4": 65,
    "RTX 4090": 165,
    "MI300X": 1307,
}
# A phase that takes a smaller share of the run than this is not worth a change of setting.
_NOTABLE = 0.1
# Seconds that it takes to receive a step from a worker: no quicker loading is worth moving there.
_HANDOVER = 5e-4


class Throughput:
    """Counts from the moment it is made, so make it just before the first step."""

    def __init__(
        self, device: torch.device, settings: LogConfig, world_size: int, precision: str
    ) -> None:
        self.flops_per_target = settings.flops_per_target
        self._device = device
        self._precision = precision
        peak = settings.peak_flops or _peak_flops(device, precision)
        self._peak_flops = peak and peak * world_size
        self._spent = {"compute": 0.0, "data": 0.0, "validation": 0.0, "saving": 0.0}
        self._began = time.perf_counter()
        self._trained = self._waited = 0.0
        self._steps = self._memory = 0
        self._memory_due = 0.0

    def add(self, phase: Phase, seconds: float) -> None:
        self._spent[phase] += seconds

    def rates(self, steps: int, samples: float, targets: float) -> dict[str, float]:
        """The speed of the steps since the last call, whose amounts over all ranks are given.

        The host runs ahead of a GPU, so only the time from one read of the device to the next
        is true. Call this just after one.
        """
        now, spent = time.perf_counter(), self._spent
        trained = now - self._began - spent["validation"] - spent["saving"]
        seconds, waited = trained - self._trained, spent["data"] - self._waited
        self._trained, self._waited = trained, spent["data"]
        self._steps += steps
        if steps == 0 or seconds <= 0:
            return {}
        if now >= self._memory_due:
            self._memory, self._memory_due = _peak_memory(self._device), now + 1
        # Digits beyond these are noise, and take time to print.
        rates = {
            "perf/samples_per_second": round(samples / seconds, 3),
            "perf/targets_per_second": round(targets / seconds, 3),
            "perf/step_time": round(seconds / steps, 7),
            "perf/data_wait": round(waited / steps, 7),
            "perf/peak_memory": self._memory,
        }
        if self.flops_per_target and self._peak_flops:
            rates["perf/mfu"] = self.flops_per_target * targets / seconds / self._peak_flops
        return rates

    def summary(self, config: Config, folder: Path) -> str:
        """A few lines on where this job's time went, and the setting most likely to help."""
        total = time.perf_counter() - self._began
        spent = dict(self._spent)
        rest = max(0.0, total - sum(spent.values()))
        # The host waits for a GPU wherever it next reads from it, outside of any phase.
        spent["compute"] += rest if self._device.type != "cpu" else 0
        spent["other"] = rest if self._device.type == "cpu" else 0
        shares = {phase: seconds / total for phase, seconds in spent.items()}
        parts = [f"{phase} {share:.0%}" for phase, share in shares.items() if share >= 0.005]
        lines = [f"Time: {duration(total)} ({', '.join(parts)})."]

        events = read_events(folder)
        if rewinds := [event for event in events if event["kind"] == "rewind"]:
            steps = sum(event["reached"] - event["step"] for event in rewinds)
            seconds = sum(event["seconds"] for event in rewinds)
            restarts = "1 restart" if len(rewinds) == 1 else f"{len(rewinds)} restarts"
            lines.append(f"Redone after {restarts}: {steps:,} steps ({duration(seconds)}).")
            shares["redone"] = seconds / max(total, time.time() - events[0]["time"])
        if spent["data"] < _HANDOVER * self._steps:
            shares["data"] = 0
        if sum(event["kind"] == "save" for event in events) == 1:
            shares["saving"] = 0  # the save at the end comes with any cadence
        if advice := self._advice(shares, config):
            lines.append(f"Most likely to help: {advice}.")
        return "\n".join(lines)

    def _advice(self, shares: dict[str, float], config: Config) -> str | None:
        workers, saves = config.num_workers, config.checkpoint.every
        cures = {
            "data": f"num_workers={2 * workers or 2} (now {workers}), to load data sooner",
            "validation": f"a longer valid.every (now {config.valid.every})",
            "saving": f"a longer checkpoint.every (now {saves})",
            "redone": f"a shorter checkpoint.every (now {saves}), to lose less at a restart",
        }
        worst = max(cures, key=lambda phase: shares.get(phase, 0))
        if shares.get(worst, 0) >= _NOTABLE:
            return cures[worst]
        if config.debug.anomaly:
            return "debug.anomaly=false"
        if self._device.type != "cuda":
            return None
        if self._precision == "fp32":
            return "precision=bf16"
        if not config.compile:
            return "compile=true"
        capacity = torch.cuda.get_device_properties(self._device).total_memory
        if _peak_memory(self._device) < capacity / 2:
            if config.parallel.activation_checkpointing:
                return "parallel.activation_checkpointing=false, as half the memory is free"
            if isinstance(config.micro_batch_size, int):
                return "a larger micro_batch_size, as half the memory is free"
        return None


def _peak_flops(device: torch.device, precision: str) -> float | None:
    if device.type != "cuda" or precision == "fp32":
        return None
    name = f" {torch.cuda.get_device_name(device).replace('-', ' ')} "
    known = [tflops * 1e12 for model, tflops in _PEAK_TFLOPS.items() if f" {model} " in name]
    return known[0] if known and " MIG " not in name else None


def _peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, and otherwise of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
