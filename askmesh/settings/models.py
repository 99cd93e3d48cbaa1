"""`[models.NAME]`: the language models that a node offers."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

from askmesh.protocol.wire import Msat, Name
from askmesh.settings.base import Section

Tokens = Annotated[int, Field(ge=1, le=10**8)]


class ModelSettings(Section):
    api: Literal["openai", "anthropic"] = "openai"
    url: str
    model: Name
    key_env: str | None = None
    actions: Literal["native", "schema", "text"] = "native"
    capabilities: Annotated[tuple[Name, ...], Field(max_length=16)] = ("tools",)
    family: Name | None = None
    context_tokens: Tokens | None = None
    max_output_tokens: Tokens = 8192
    fuel_per_token: Annotated[int, Field(ge=1, le=10**6)] = 1
    starts_thinking: bool = False
    """Whether the chat template opens `<think>` itself, so that a reply only closes it."""
    timeout_s: Annotated[float, Field(gt=0)] = 300
    """How long the server may stay silent."""
    options: dict[str, JsonValue] = {}
    """More fields for every request, in the provider's own words."""
    ecash_mint: str | None = None
    ecash_msat: Msat = 0
    """What goes with each call. The provider returns the change."""

    @field_validator("key_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not (name.isascii() and name.isidentifier()):
            raise ValueError("put the key in an environment variable, and give that one's name")
        return name

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be a URL such as http://127.0.0.1:11434/v1")
        if "@" in parts.netloc:
            raise ValueError("must hold no password: name a variable with the key in key_env")
        path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/messages")
        return parts._replace(path=path or "/v1", fragment="").geturl()

    @model_validator(mode="after")
    def _one_way_to_pay(self) -> Self:
        if bool(self.ecash_mint) != bool(self.ecash_msat):
            raise ValueError("ecash_mint and ecash_msat go together")
        if self.ecash_mint and self.key_env:
            raise ValueError("a model is paid by key_env or by ecash_mint, not by both")
        return self
