"""`[oversight]`: how agents are watched, and who may let them go on."""

from askmesh.settings.base import Section


class OversightSettings(Section):
    pass
