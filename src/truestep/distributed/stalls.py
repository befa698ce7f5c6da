"""Reads from a rank's stack what it is doing, and tells which rank holds up the others."""

import re
import sys
import traceback
from dataclasses import dataclass, field
from types import FrameType

import torch.distributed as dist

# A compiled model also *runs* through files of dynamo and inductor, so these are only the
# files that build one.
_COMPILING = re.compile(
    r"torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|codecache|autotune_process)"
    r"|_functorch/aot_autograd\.py:aot_module|utils/cpp_extension)"
    r"|triton_heuristics\.py:(autotune|coordinate_descent|precompile)"
    r"|triton/(compiler/|runtime/build|testing)"
)
_DEBUGGING = re.compile(r"/(bdb|pdb)\.py|pydevd.*:_?do_wait_suspend|debugpy/.*:wait_for_client")
_WAITING = re.compile(r"torch/distributed/|deepspeed/comm/")


@dataclass
class Status:
    """What a rank's watchdog tells the others."""

    tick: int = 0
    """Rises for as long as the process runs and can be heard."""
    progress: int = 0
    """Rises for as long as it trains."""
    left: bool = False
    """It has come out of the watched code."""
    excuse: str | None = None
    """A reason to be slow."""
    waiting: bool = False
    """Its innermost call is to a collective."""
    issued: dict[str, int] = field(default_factory=dict)
    """How many collectives it has begun in each process group."""
    stack: str = ""


def observe(status: Status, thread: int, phase: str | None) -> None:
    """Fill in what a thread that has made no progress is doing."""
    frames = sys._current_frames()
    calls = {each: _calls(frame) for each, frame in frames.items()}
    # On a GPU, the backward pass is compiled and debugged in a thread of its own.
    everywhere = "\n".join(call for stack in calls.values() for call in stack)
    status.excuse = phase
    if _COMPILING.search(everywhere):
        status.excuse = "compiling"
    elif _DEBUGGING.search(everywhere):
        status.excuse = "in a debugger"
    status.waiting = bool(_WAITING.search(calls[thread][0]))
    status.stack = "".join(traceback.format_stack(frames[thread], limit=30))
    status.issued = _collectives_issued()


def _calls(frame: FrameType) -> list[str]:
    """`file:function`, from the innermost call outwards."""
    codes = (each.f_code for each, _ in traceback.walk_stack(frame))
    return [f"{code.co_filename}:{code.co_name}" for code in codes]


def _collectives_issued() -> dict[str, int]:
    groups = list(dist.distributed_c10d._world.pg_names.items())
    return {
        name: group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        for group, name in groups
        if group.name() in ("gloo", "nccl")
    }


def excused(statuses: dict[int, Status]) -> bool:
    """Whether a rank that the others may be waiting for has a reason to be slow."""
    inside = [status for status in statuses.values() if not status.left]
    working = [status for status in inside if not status.waiting]
    return any(status.excuse for status in working or inside)


def blame(statuses: dict[int, Status], seconds: float) -> str:
    """Name the ranks that the others wait for, with their stacks."""
    inside = {rank: status for rank, status in statuses.items() if not status.left}
    working = [rank for rank, status in inside.items() if not status.waiting]
    # A wait inside the backward pass or on a GPU does not show in the stack, but the rank that
    # waits has begun a collective that the stuck one has not.
    stuck = [rank for rank in working if not _ahead(inside[rank], list(inside.values()))] or working
    if stuck:
        headline = f"{name_ranks(stuck)} made no progress for {seconds:g} seconds."
        if others := [rank for rank in statuses if rank not in stuck]:
            headline += f" {name_ranks(others)} waited."
    else:
        headline = (
            f"Every rank has waited in a collective for {seconds:g} seconds. "
            "They may not all be in the same one."
        )
    by_stack: dict[str, list[int]] = {}
    for rank in stuck or inside:
        by_stack.setdefault(inside[rank].stack, []).append(rank)
    stacks = "".join(f"{name_ranks(ranks)}:\n{stack}" for stack, ranks in by_stack.items())
    return f"{headline}\n{stacks}If a step can rightly take this long, raise guard.stall."


def _ahead(status: Status, everyone: list[Status]) -> bool:
    return any(
        count > other.issued.get(group, count)
        for group, count in status.issued.items()
        for other in everyone
    )


def name_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]}"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"Ranks {', '.join(map(str, ranks[:8]))}{more}"
