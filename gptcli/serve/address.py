"""The socket that the server listens on. Importing this does not import torch."""

import ipaddress
import socket

from gptcli.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        advice = "Try another --host or --port, or any free port with --port 0."
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. {advice}") from None
    # Connections inherit this, so each token is sent without delay.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
