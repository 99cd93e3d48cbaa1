"""Keeps the peers, some of which default to public servers, off every network but loopback."""

import socket


def require_loopback_only():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("error: this runs only in a loopback-only namespace. Use scripts/bench.")
