"""Checks that ranks reach the same collectives in the same order.

Collectives are matched by their order alone. If one rank skipped a layer that communicates, the
ranks would hang, abort, or silently mix the tensors of two different layers.
"""

from typing import Any

import torch
import torch.distributed as dist

from truestep.distributed.group import Group
from truestep.errors import UsageError

FINISHED = "has finished"
_FAILED = "has failed"
_MESSAGE_BYTES = 256
_unawaited: list[Any] = []


def check_order(group: Group, action: str, advice: str) -> None:
    """Raise unless the previous rank is at the same point. `action` reads like "runs layers.3".

    Each rank compares with one neighbour, over the CPU, so the cost is the same for any world size.
    """
    if group.size == 1:
        return
    own, theirs, works = _exchange(group, action)
    for work in works:
        work.wait()
    if theirs != own and (other := theirs.decode(errors="replace").rstrip()) != _FAILED:
        raise UsageError(f"This rank {action} while another {other}, but {advice}")


def report_failure(group: Group) -> None:
    """Send a failure notice in place of the next check, so no neighbour hangs. Does not block."""
    if group.size > 1:
        _unawaited.append(_exchange(group, _FAILED))


def _exchange(group: Group, action: str) -> tuple[bytearray, bytearray, list[Any]]:
    own = bytearray(action.encode()[-_MESSAGE_BYTES:].ljust(_MESSAGE_BYTES))
    theirs = bytearray(_MESSAGE_BYTES)
    outgoing, incoming = (torch.frombuffer(each, dtype=torch.uint8) for each in (own, theirs))
    works = [
        dist.irecv(incoming, group=group.cpu_group, group_src=(group.rank - 1) % group.size),
        dist.isend(outgoing, group=group.cpu_group, group_dst=(group.rank + 1) % group.size),
    ]
    return own, theirs, works
