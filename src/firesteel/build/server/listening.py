"""Where a server may listen."""

import ipaddress
import socket


def is_loopback(host: str) -> bool:
    """No name is looked up, since what it means can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, token: str) -> socket.socket:
    if not token and not is_loopback(host):
        raise ValueError(f"Other machines could reach {host!r}, so it needs a token. Set FIRESTEEL_SERVER_TOKEN.")
    if not (token.isascii() and token.isprintable()):
        raise ValueError("FIRESTEEL_SERVER_TOKEN must be printable ASCII.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server(("127.0.0.1" if host == "localhost" else host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits for its headers' acknowledgement
    return listener
