"""How ranks find each other: the store, and gloo's network interface.

torch's own store listens on every address, and gloo's own choice of interface is often loopback.
"""

import os
import socket
from datetime import timedelta
from ipaddress import ip_address

import psutil
import torch.distributed as dist

from burnish.distributed.rank_info import RankInfo

LOOPBACK = "127.0.0.1"
JOINING_TIMEOUT = timedelta(minutes=10)


def loopback_store(port: int = 0) -> dist.TCPStore:
    """Return a store on loopback. While it lives, torch uses it and opens no other on that port."""
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def find_store(place: RankInfo) -> dist.Store:
    """Return torchrun's store, or else one that rank 0 serves."""
    serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    is_local = serves and os.environ["MASTER_ADDR"] == LOOPBACK
    loopback = loopback_store(int(os.environ["MASTER_PORT"])) if is_local else None
    store, *_ = next(dist.rendezvous("env://", place.rank, place.size, timeout=JOINING_TIMEOUT))
    store = loopback or store
    store.set_timeout(JOINING_TIMEOUT)
    return store


def choose_interface(store: dist.Store, place: RankInfo) -> None:
    """Select the interface by which this rank reaches the other nodes. Every rank must call it."""
    local = address_towards(os.environ["MASTER_ADDR"])
    store.set(str(place.rank), local)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    everyone = [value.decode() for value in store.multi_get([str(n) for n in range(place.size)])]
    routable = [address for address in everyone if not ip_address(address).is_loopback]
    if not routable or set(everyone) == {local}:
        local = LOOPBACK
    elif ip_address(local).is_loopback:  # To the first host, its own name may mean 127.0.1.1.
        local = address_towards(routable[0])
    if name := interface_of(local):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def address_towards(host: str) -> str:
    """Return the local address on the route to a host. Connecting a UDP socket sends nothing."""
    found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0].partition("%")[0]
