"""`[hub]`: the relay and blob server that a node can host."""

import contextlib
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, field_validator

from askmesh.settings.base import Section


class HubSettings(Section):
    listen: str | None = None
    """HOST:PORT. The node hosts no hub unless this is set."""
    url: str | None = Field(default=None, pattern=r"^https?://[^/?#\s]+/?$")
    """Where others reach the hub. If set, proofs of identity made for another name are refused."""
    open: bool = False
    """Serve strangers too, within the quotas that they all share."""
    events_mb: PositiveInt = 1024
    blobs_mb: PositiveInt = 20_480
    keep_days: PositiveInt = 30
    """How long a blob stays after its last use."""
    stranger_events_mb: PositiveInt = 128
    stranger_blobs_mb: PositiveInt = 1024
    stranger_requests_per_s: PositiveInt = 200

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, listen: str | None) -> str | None:
        if listen is not None:
            host_and_port(listen)
        return listen


def host_and_port(listen: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{listen}")
        if parts.hostname and parts.port is not None and parts.netloc == listen:
            return parts.hostname, parts.port
    raise ValueError("write it as HOST:PORT, such as 127.0.0.1:7447")
