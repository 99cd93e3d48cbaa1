"""`[models.NAME]`: the language models that a node offers."""

from askmesh.settings.base import Section


class ModelSettings(Section):
    pass
