"""A run whose reader has gone: after `| head`, a Ctrl-C under `| tee`, or a dropped ssh link."""

import os
import subprocess
import sys

import pytest

from truestep.utils.messages import SafeStream

# Each program waits for its input to end, by which time its output has no reader.
PRINTS = """
import sys
from truestep.utils.messages import ignore_closed_output
print("left in the buffer")
sys.stdin.read()
with ignore_closed_output():
    print("x", file=sys.stderr)
    sys.exit(130)
"""
MESSAGES = """
import sys, truestep as ts
from truestep.metrics.progress import open_progress
progress = open_progress(0, 9)
open(sys.argv[1], "w").close()
sys.stdin.read()
progress.show(1, {"train/loss": 1.0, "valid/loss": 1.0})
ts.warn("y")
progress.close()
sys.exit(130)
"""


def exit_code(program, reader, writer):
    os.mkfifo("started")
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    with subprocess.Popen(
        [sys.executable, "-c", program, "started"],
        stdin=subprocess.PIPE,
        stdout=writer,
        stderr=writer,
        env=environment | {"TERM": "xterm"},
    ) as process:
        if "sys.argv" in program:
            os.close(os.open("started", os.O_RDONLY))
        os.close(reader)
        os.close(writer)
    return process.returncode


@pytest.mark.parametrize("open_output", [os.pipe, os.openpty], ids=["pipe", "terminal"])
@pytest.mark.parametrize("program", [PRINTS, MESSAGES], ids=["prints", "messages"])
def test_a_closed_output_changes_no_exit_code(program, open_output):
    assert exit_code(program, *open_output()) == 130


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_that_is_lost_to_a_full_disk_is_still_an_error():
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError, match="No space"):  # noqa: PTH123
        SafeStream(full).write(b"x")
