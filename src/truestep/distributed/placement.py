"""Where this process stands in its job, read from the launcher's environment."""

import os
import re
import sys
import zlib
from dataclasses import dataclass

from truestep.errors import UsageError

# Each launcher's names for the rank, the world size and the rank on this host. The first row is
# that of torchrun, accelerate and deepspeed, any of which may itself run under srun or mpirun.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # Only srun sets a step's task count. SLURM_NTASKS is also there in a plain sbatch script.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def placement() -> Placement:
    for rank, size, local_rank in _VARIABLES:
        if rank in os.environ and size in os.environ:
            return Placement(*(int(os.environ.get(name, 0)) for name in (rank, size, local_rank)))
    return Placement()


def meeting_point() -> tuple[str, int]:
    """The host and port at which the ranks find each other."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        host = host or first_host(nodes)
        # Jobs and steps that share a host need different ports, below the ephemeral range.
        step = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ.get("SLURM_STEP_ID", 0))
        port = port or str(15000 + step % 15000)
    if not host:
        raise UsageError(
            f"This is one of {placement().size} ranks, but MASTER_ADDR is not set. "
            "Set it to the name of rank 0's host, or start the job with torchrun."
        )
    return host, int(port or 29500)


def first_host(nodes: str) -> str:
    """The first name in a SLURM node list, such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def restart_count() -> int:
    """How often the elastic agent has restarted this job."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def job_id() -> str | None:
    """A name for this job that stays the same over elastic restarts and requeues."""
    command = f"{zlib.crc32(repr(sys.argv).encode()):08x}"  # one id may serve several
    # An interactive allocation holds many unrelated runs, so only a batch job counts.
    if "SLURM_JOB_ID" in os.environ and not _is_interactive():
        return f"slurm-{os.environ['SLURM_JOB_ID']}-{command}"
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if run_id != "none":
        return f"{run_id}-{command}"
    # torchrun's default rendezvous has no id, but each agent makes one temporary folder.
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        found = re.search(r"none_(\w+)/attempt_", error_file)
        return f"torchrun-{found[1]}" if found else None
    return None


def _is_interactive() -> bool:
    batch = os.environ.get("ENVIRONMENT") == "BATCH"  # sbatch sets this, salloc does not
    return not batch or "ipykernel" in sys.modules
