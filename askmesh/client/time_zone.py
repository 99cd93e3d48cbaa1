"""Gives a native job its caller's time zone, since its dates would otherwise be UTC's."""

import os
import time


def zone_variable() -> dict[str, str]:
    """Nothing if this machine keeps UTC, or does not name its zone."""
    zone = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    if zone.startswith("/"):  # on a node, that path would be another file
        zone = os.path.realpath(zone).partition("/zoneinfo/")[2]
    return {"TZ": zone} if zone and (time.timezone or time.daylight) else {}
