"""Starts ranks: for a function, from a script or a notebook, and for a command line."""

import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO, Any, TypeVar

import cloudpickle
import torch.distributed as dist
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from truestep.distributed.agent import USAGE_ERROR, Agent
from truestep.distributed.failures import limit_exit_time, lost_a_peer
from truestep.distributed.outcome import Outcome
from truestep.distributed.placement import placement, restart_count
from truestep.errors import TrainingError, UsageError

T = TypeVar("T")

_SECONDS_FOR_HOSTS_TO_MEET = 900


def inside_launcher() -> bool:
    """Whether this process is already a rank of some launcher's job."""
    return dist.is_initialized() or dist.is_torchelastic_launched() or placement().size > 1


def launch(fn: Callable[..., T], *args: Any, nproc: int, max_restarts: int = 0) -> T:
    """Call `fn(*args)` on `nproc` new ranks of this host, and return rank 0's result.

    `fn` may be a closure or come from a notebook's cell. The ranks work on copies of it and of
    `args`. After a failure they start again, up to `max_restarts` times, and the last failure's
    exception is raised here. Under another launcher this just calls `fn`.
    """
    _check_counts(nproc, max_restarts)
    if inside_launcher() or (nproc == 1 and max_restarts == 0):
        return fn(*args)
    with ExitStack() as stack:
        # Files without a name, which only the ranks can reach: the call, then each one's outcome.
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(1 + nproc)]
        _write_call(files[0], fn, args)
        handles = [file.fileno() for file in files]
        # The search path comes first, since truestep itself may be found through it.
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; sys.argv[:] = {sys.argv!r}; "
            f"from {__name__} import _serve; _serve({handles})"
        )
        code = _run(["-c", program], nproc, max_restarts, shared_files=handles)
        outcomes = {rank: each for rank, file in enumerate(files[1:]) if (each := _read(file))}
    for rank, outcome in outcomes.items():
        if code and outcome.trace is not None:
            outcome.unwrap(rank)
    if code:
        raise TrainingError(f"The ranks ended with exit code {code}. Their output tells why.")
    result: T = outcomes[0].unwrap(0)
    return result


def launch_command(
    argv: list[str],
    *,
    nproc: int,
    nnodes: int = 1,
    node_rank: int = 0,
    rendezvous: str | None = None,
    max_restarts: int = 0,
) -> int:
    """Run `python *argv` as `nproc` ranks on this host, and return their exit code.

    With several hosts, call this on each, with `rendezvous` as the `host:port` of node 0.
    """
    _check_counts(nproc, max_restarts)
    if not 0 <= node_rank < nnodes:
        raise UsageError(f"With nnodes={nnodes}, node_rank={node_rank} is not one of the nodes.")
    if nnodes == 1:
        return _run(argv, nproc, max_restarts)
    host, _, port = (rendezvous or "").rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 2**16:
        raise UsageError(
            f"With nnodes={nnodes}, rendezvous must be node 0's name and a free port there, "
            f"such as 'gpu01:29500', not {rendezvous!r}."
        )
    try:
        meeting = _meeting(host.strip("[]"), int(port), node_rank, nnodes)
        return _run(argv, nproc, max_restarts, meeting)
    except dist.DistError as error:
        raise TrainingError(
            f"Node {node_rank} of {nnodes} could not meet the others at {rendezvous}. Check that "
            f"all are running, and that the port is free and can be reached. ({error})"
        ) from None


def _check_counts(nproc: int, max_restarts: int) -> None:
    for name, count, least in (("nproc", nproc, 1), ("max_restarts", max_restarts, 0)):
        if not isinstance(count, int) or count < least:
            raise UsageError(f"{name} must be a whole number, at least {least}, not {count!r}.")


def _meeting(host: str, port: int, node_rank: int, nnodes: int) -> StaticTCPRendezvous:
    return StaticTCPRendezvous(host, port, node_rank, nnodes, "agents", _SECONDS_FOR_HOSTS_TO_MEET)


def _run(
    argv: list[str],
    nproc: int,
    max_restarts: int,
    meeting: StaticTCPRendezvous | None = None,
    shared_files: Sequence[int] = (),
) -> int:
    if meeting is None:
        # Holds a free port, on which the rendezvous then shares this server.
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, multi_tenant=True)
        meeting = _meeting(server.host, server.port, node_rank=0, nnodes=1)
    agent = Agent(argv, meeting, nproc, max_restarts, shared_files)
    agent.run()
    return agent.exit_code


def _write_call(file: IO[bytes], fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        cloudpickle.dump((fn, args), file)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"launch cannot copy the function, its arguments or a variable that it uses to the "
            f"ranks: {error}. Create that object inside the function."
        ) from error
    file.flush()


def _read(file: IO[bytes]) -> Outcome | None:
    file.seek(0)
    try:
        outcome: Outcome = pickle.load(file)
    except (EOFError, pickle.UnpicklingError):  # the rank was killed
        return None
    return outcome


def _serve(handles: list[int]) -> None:
    """A launched rank's whole life."""
    rank = placement().rank
    with open(handles[1 + rank], "wb") as reply:  # noqa: PTH123
        reply.seek(0)
        reply.truncate()  # an earlier attempt's
        try:
            # Mapped, since the ranks share one position in the file.
            with mmap.mmap(handles[0], 0, access=mmap.ACCESS_READ) as call:
                fn, args = pickle.loads(call)
            result = fn(*args)
            pickle.dump(Outcome.returned(result if rank == 0 else None), reply)
        except BaseException as error:
            if not lost_a_peer(error):
                pickle.dump(Outcome.raised(error), reply)
            retried = restart_count() < int(os.environ["TORCHELASTIC_MAX_RESTARTS"])
            if isinstance(error, SystemExit) or (retried and not isinstance(error, UsageError)):
                raise
            # The caller raises it, so it is not shown here too.
            limit_exit_time()
            sys.exit(USAGE_ERROR if isinstance(error, UsageError) else 1)
