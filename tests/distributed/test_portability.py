"""One process trains where Python lacks the names that only POSIX or Linux has."""

from tests.distributed.jobs import Command

# torch is imported first, because its Linux build needs some of these names.
WITHOUT_POSIX = """
import faulthandler, os, signal, sys
import torch, torch._dynamo, filelock, fsspec, psutil

on_windows = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}
for name in dir(signal):
    if name.startswith(("SIG", "pthread_", "sigwait", "setitimer")) and name not in on_windows:
        delattr(signal, name)
for name in ("killpg", "setpgid", "setsid", "fork", "register_at_fork", "sched_getaffinity",
             "getuid", "geteuid", "pread", "pwrite", "posix_fadvise", "fdatasync", "O_DIRECTORY"):
    vars(os).pop(name, None)
del faulthandler.register, faulthandler.unregister
sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None)
sys.platform = "win32"

from tests.distributed.script import fit

fit(max_steps=2)
assert fit(max_steps=4).step == 4
"""


def test_one_process_trains_and_resumes_without_posix():
    with Command("-c", WITHOUT_POSIX) as command:
        assert command.exit_code() == 0
