"""`[hub]`: the relay and blob server that a node can host."""

from askmesh.settings.base import Section


class HubSettings(Section):
    listen: str | None = None
    """HOST:PORT. The node hosts no hub unless this is set."""
    open: bool = False
