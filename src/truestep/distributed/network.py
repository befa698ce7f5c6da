"""Chooses the network interface that the ranks talk over."""

import contextlib
import ipaddress
import socket

import psutil
import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def loopback_store() -> dist.TCPStore:
    """A store on a free loopback port. A default `TCPStore` would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


def loopback_variables() -> dict[str, str]:
    """Environment variables that keep gloo's and NCCL's sockets on this host."""
    return dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface_of(LOOPBACK))


def address_towards(host: str) -> str:
    """The address from which this host would reach `host`, or "" if it has no route there."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # with UDP this only looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    return ""


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return ""


def choose_interface(addresses: list[str], rank: int) -> str:
    """This rank's interface, given the address from which each rank reaches the master."""
    remote = [each for each in addresses if each and not ipaddress.ip_address(each).is_loopback]
    # If this rank has only a loopback address, use the interface that leads to a remote rank. On
    # the master's host, its name often resolves to 127.0.1.1, which other hosts cannot reach.
    if remote and addresses[rank] not in remote:
        return interface_of(address_towards(remote[0]))
    return interface_of(addresses[rank])
