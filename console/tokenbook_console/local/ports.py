"""Loopback ports for servers that cannot inherit an open socket."""

import random
import socket

LOOPBACK = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes a port while its server restarts.
_NON_EPHEMERAL_PORTS = range(15000, 32000)


def is_port_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def find_free_port() -> int:
    for port in random.SystemRandom().sample(_NON_EPHEMERAL_PORTS, 100):
        if is_port_free(port):
            return port
    raise OSError(f"No free port on {LOOPBACK}")
