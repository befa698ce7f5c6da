"""This process's rank and job, read from the environment variables that its launcher set."""

import os
import re
import sys
import zlib
from dataclasses import dataclass

import psutil

from truestep.errors import UsageError

# A rank sets this variable on joining its job, so that its child processes do not join too.
_JOINED = "TRUESTEP_JOINED"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def placement() -> Placement:
    """Read this process's rank, world size and local rank from the launcher's variables.

    The innermost launcher is checked first, since torchrun may itself run under srun.
    """
    if _is_child_of_a_rank():
        return Placement()
    if _has("RANK", "WORLD_SIZE"):  # torchrun, accelerate, deepspeed
        return _read("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if _has("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        return _read("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
    # Detect srun by SLURM_STEP_NUM_TASKS, since sbatch and salloc also set SLURM_NTASKS.
    in_slurm_step = _has("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    # srun also sets PMI_RANK and PMI_SIZE. So inside a SLURM step, use them only together with
    # MPI_LOCALRANKID, which only MPICH's mpirun sets.
    if _has("PMI_RANK", "PMI_SIZE") and (_has("MPI_LOCALRANKID") or not in_slurm_step):
        return _read("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
    if in_slurm_step and not _in_slurm_shell():
        return _read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return Placement()


def _has(*names: str) -> bool:
    return all(os.environ.get(name) for name in names)


def _read(*names: str) -> Placement:
    return Placement(*(int(os.environ.get(name) or 0) for name in names))


def _in_slurm_shell() -> bool:
    """Whether this process was started from the shell of `srun --pty`, or from a batch script.

    Such a process inherits SLURM's variables without being a rank. To tell, inspect the process
    that SLURM itself started.
    """
    if os.environ["SLURM_PROCID"] != "0":
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        is_batch_script = any(word.endswith("/slurm_script") for word in task.cmdline())
        has_pty = _has("SLURM_PTY_PORT") and task.terminal() is not None
    except (KeyError, psutil.Error):  # a container may hide the task's process
        return _has("SLURM_PTY_PORT")
    return task.pid != os.getpid() and (has_pty or is_batch_script)


def mark_as_joined() -> None:
    os.environ[_JOINED] = f"{os.getpid()} {_job_variables()}"


def _is_child_of_a_rank() -> bool:
    """Whether this process only inherited the launcher's variables from a rank that has joined."""
    pid, _, variables = os.environ.get(_JOINED, "").partition(" ")
    return variables == _job_variables() and pid != str(os.getpid())


def _job_variables() -> str:
    names = ("RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
    return ",".join(os.environ.get(name, "") for name in names)


def under_elastic_agent() -> bool:
    """Whether torchrun, or truestep's own launcher, started this process."""
    return _has("TORCHELASTIC_RUN_ID") and not _is_child_of_a_rank()


def meeting_point() -> tuple[str, int]:
    """The host and port at which the ranks find each other."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        host = host or first_host(nodes)
        # Derive the port from the job and step ids, since several jobs or steps may share a host.
        # Keep it below the range of ephemeral ports.
        step = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ.get("SLURM_STEP_ID", 0))
        port = port or str(15000 + step % 15000)
    if not host:
        raise UsageError(
            f"This is one of {placement().size} ranks, but MASTER_ADDR is not set. "
            "Set it to the name of rank 0's host, or start the job with torchrun. "
            "To run as one process, set RANK=0 and WORLD_SIZE=1."
        )
    return host, int(port or 29500)


def first_host(nodes: str) -> str:
    """The first name in a SLURM node list, such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def restart_count() -> int:
    """How many times the elastic agent has restarted this job."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def job_id() -> str | None:
    """A name for this job that stays the same over elastic restarts and requeues."""
    # Include a hash of the command line, since one job may run several commands.
    command = f"{zlib.crc32(repr(sys.argv).encode()):08x}"
    # Use SLURM's job id only for a batch job, since an interactive job holds many unrelated runs.
    if "SLURM_JOB_ID" in os.environ and not _is_interactive():
        return f"slurm-{os.environ['SLURM_JOB_ID']}-{command}"
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if run_id != "none":
        return f"{run_id}-{command}"
    # torchrun's default rendezvous has no id, so use the name of the agent's temporary folder.
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        found = re.search(r"none_(\w+)/attempt_", error_file)
        return f"torchrun-{found[1]}" if found else None
    return None


def _is_interactive() -> bool:
    batch = os.environ.get("ENVIRONMENT") == "BATCH"  # sbatch sets this, salloc does not
    return not batch or "ipykernel" in sys.modules
