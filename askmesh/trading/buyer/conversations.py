"""Knows a conversation by its turns, and remembers which node and model last answered it."""

import hashlib
from itertools import accumulate
from typing import NamedTuple

from askmesh.dialects.encoding_cache import TURN_JSON, EncodingCache
from askmesh.dialects.token_estimates import tokens_of
from askmesh.limits import MIB
from askmesh.market.buyer.orders import PromptFacts
from askmesh.protocol.chat import LlmTask, Turn
from askmesh.recent_values import RecentValues

CONVERSATIONS_BYTES = 64 * MIB  # as the cache counts them, which makes 16,384 prompts

_TURN_HASHES = EncodingCache[Turn, bytes](
    lambda turn: hashlib.sha256(*TURN_JSON.each([turn])).digest()
)


class HashedPrompt:
    """A prompt's turns as a chain of hashes, so that each of its prefixes has a name."""

    def __init__(self, task: LlmTask) -> None:
        self.task = task
        tools = b"".join(tool.encode() for tool in task.tools)
        self.tools_digest = hashlib.sha256(tools).digest()
        self.sizes = list(accumulate(map(len, TURN_JSON.each(task.turns)), initial=len(tools)))
        """For each number of turns, their bytes with those of the tools."""
        chain = hashlib.sha256()
        self.digests = [chain.hexdigest()]
        """For each number of turns, their hash."""
        for digest in _TURN_HASHES.each(task.turns):
            chain.update(digest)
            self.digests.append(chain.hexdigest())

    def tokens(self, turns: int) -> int:
        return tokens_of(self.sizes[turns], self.task.turns[:turns])

    def name(self, turns: int) -> str:
        """One who names another model starts another conversation."""
        return f"{self.digests[turns]} {self.task.model or ''}"


class Answerer(NamedTuple):
    seller: str
    model: str


class Conversations:
    def __init__(self) -> None:
        self._answerers = RecentValues[Answerer](CONVERSATIONS_BYTES)

    def note(self, prompt: PromptFacts, answerer: Answerer) -> None:
        self._answerers.put(prompt.name, answerer, 0)

    def recall(self, prompt: HashedPrompt) -> tuple[PromptFacts, Answerer | None]:
        """A prompt follows another only if it holds all of that one, and then a reply.

        So those that merely begin alike, with one system prompt or set of examples, are apart.
        """
        task, answerer, held = prompt.task, None, 0
        for at in reversed(range(count := len(task.turns))):
            is_reply = task.turns[at].role == "assistant"
            if is_reply and (answerer := self._answerers.get(prompt.name(at))):
                held = prompt.tokens(at)
                break
        facts = PromptFacts(
            prompt.name(count),
            prompt.tokens(count),
            held,
            task.max_tokens,
            task.capabilities,
            task.verbatim,
        )
        return facts, answerer
