import io
import itertools
import re
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.metrics.logs import open_log, write_steps
from truestep.metrics import progress
from truestep.metrics import throughput as timing

LINE = {"train/loss": 2.5, "perf/samples_per_second": 1200.0, "perf/targets_per_second": 76800.0}


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    for module in (progress, timing):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_plain_lines_are_throttled_and_time_left_comes_from_this_jobs_steps(clock, caplog):
    log = open_log(step=9000, total=10_000, progress=True)
    clock.now = 500  # a slow start
    for step in range(9001, 9026):
        clock.now += 1
        log.write(step, dict(LINE))
    log.close("stopped")
    assert len(caplog.messages) == 3
    assert caplog.messages[-1] == (
        "step 9,021/10,000  loss 2.5  16m 19s left  1.2k samples/s  76.8k targets/s"
    )


def test_scores_are_shown_with_their_names_as_text(caplog):
    log = open_log(progress=True)
    log.write(5, {"valid/loss": 1.25, "valid/[red]\x1b[2J": 0.5, "other": 1.0})
    log.close("finished")
    assert caplog.messages == ["step 5  valid/loss 1.25  valid/[red]\\u001b[2J 0.5"]


@pytest.mark.parametrize("width", [30, 60, 140])
def test_the_bar_fits_one_line(width, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(width))
    log = open_log(total=100, progress=True)
    log.write(50, LINE)
    print("[bold]mine[/]", end="", file=sys.stderr, flush=True)
    log.close("finished")

    assert sys.stderr is terminal
    shown = re.sub(r"\x1b\[[\d?;]*\w", "", terminal.getvalue())
    assert "[bold]mine[/]" in shown
    last = shown.rpartition("\r")[2].rstrip("\n")
    assert re.fullmatch(r"step 50/100 .* loss 2\.5.*", last)
    assert len(last) < width
    assert ("targets/s" in last) == (width == 140)


def test_rates_leave_out_validation_and_saving(clock):
    settings = ts.LogConfig(flops_per_target=1e6, peak_flops=1e9)
    timings = timing.Throughput(torch.device("cpu"), settings, 2, "fp32")
    for _ in range(2):
        clock.now += 10
        for phase, seconds in {"data": 1, "validation": 5, "saving": 1}.items():
            timings.add(phase, seconds)
        rates = timings.rates(10, 80, 2000)
        assert 1e7 < rates.pop("perf/peak_memory") < 1e11
        assert rates == {
            "perf/samples_per_second": 20,
            "perf/targets_per_second": 500,
            "perf/step_time": 0.4,
            "perf/data_wait": 0.1,
            "perf/mfu": 0.25,
        }


@pytest.mark.parametrize(
    ("device", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_peak_is_known_only_for_whole_devices_in_the_table(device, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: device)
    assert timing._peak_flops(torch.device("cuda"), "bf16") == (tflops and tflops * 1e12)


def test_the_closing_line_divides_the_time_by_phase(clock):
    timings = timing.Throughput(torch.device("cpu"), ts.LogConfig(), 1, "fp32")
    clock.now += 200
    timings.add("compute", 120)
    timings.add("data", 60)
    assert timings.summary(folder=Path()) == "Time: 3m 20s (compute 60%, data 30%, other 10%)."


def test_the_metrics_work_without_the_resource_module_as_on_windows():
    code = """
import sys, torch, truestep as ts
ts.LogConfig()
sys.modules["resource"], sys.platform = None, "win32"
from truestep.metrics.throughput import Throughput
assert Throughput(torch.device("cpu"), ts.LogConfig(), 1, "fp32").rates(1, 1, 1)["perf/step_time"]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_closing_lines_count_work_redone(monkeypatch):
    seconds = itertools.count(1000, 10)
    monkeypatch.setattr(time, "time", lambda: next(seconds))
    log = open_log()
    log.event("start", 0)
    state = log.position()
    write_steps(log, [1, 2, 3])
    log.close("failed")
    open_log(state=state).close("finished")

    timings = timing.Throughput(torch.device("cpu"), ts.LogConfig(), 1, "fp32")
    summary = timings.summary(folder=Path("run"))
    assert "Redone after 1 restart: 3 steps (30s)." in summary
