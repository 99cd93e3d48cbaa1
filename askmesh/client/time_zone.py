"""Gives a native job its caller's time zone, since its dates would otherwise be UTC's."""

import os
import time


def zone_variable() -> dict[str, str]:
    """Nothing if this machine keeps UTC, or does not name its zone."""
    linked = os.path.realpath("/etc/localtime").partition("/zoneinfo/")[2]
    zone = os.environ.get("TZ", linked)
    return {"TZ": zone} if zone and (time.timezone or time.daylight) else {}
