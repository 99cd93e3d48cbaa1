"""`[agent]`: the tools, grants and profiles of the agent executor."""

from askmesh.settings.base import Section


class AgentSettings(Section):
    pass
