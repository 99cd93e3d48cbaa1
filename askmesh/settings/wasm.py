"""`[wasm]`: the sandbox."""

from askmesh.settings.base import Section


class WasmSettings(Section):
    pass
