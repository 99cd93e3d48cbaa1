"""What this askmesh can do that an earlier one cannot. Offers and asks name these."""

import re
from functools import lru_cache

VERSION = "0.2.0"
FIRST_VERSION = "0.1.0"  # which names neither itself nor any feature

BUYER_TOOLS = "buyer-tools"
CHAT = "chat"
DEFINITION = "definition"
FILE_TIMES = "file-times"
FOLDER = "folder"
HISTORY = "history"
ITEM_SEEDS = "item-seeds"
PACKAGES = "packages"
PARTS = "parts"
PROVENANCE = "provenance"
QUOTED_TOOLS = "quoted-tools"
REUPLOAD = "reupload"
RUN_STATE = "run-state"
STREAMS = "streams"
TIME = "time"

FEATURES = {
    BUYER_TOOLS: "tools that run on the buyer's machine",
    CHAT: "images and the newer fields of a model call",
    DEFINITION: "an agent's instructions, skills and profile from its buyer",
    FILE_TIMES: "the times of files",
    FOLDER: "a folder that an agent can change",
    HISTORY: "a long prompt in parts",
    ITEM_SEEDS: "a seed for each input of a batch",
    PACKAGES: "packages and projects in the sandbox's Python",
    PARTS: "large bodies in parts",
    PROVENANCE: "marks on text that is not the user's",
    QUOTED_TOOLS: "quotes that name the operator's tools",
    REUPLOAD: "uploading a lost blob again",
    RUN_STATE: "a running job's cost and approvals",
    STREAMS: "live output",
    TIME: "--time",
}
"""Each with the words for it in a message."""


@lru_cache(64)
def is_behind(version: str) -> bool:
    """Whether a peer's askmesh is older than ours, and so has faults that ours has mended."""
    return _numbers(version) < _OURS


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:3]))


_OURS = _numbers(VERSION)
