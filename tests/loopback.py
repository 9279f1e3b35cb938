"""Dask for tests."""

# Dask's own command, which stops rather than address anything but this machine's loopback.
DASK = """
import sys

def loopback_only(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        if arguments[1][0] not in ("127.0.0.1", "::1"):
            raise SystemExit(f"{event} to {arguments[1]}")

sys.addaudithook(loopback_only)
from dask.__main__ import main
main()
"""
