"""A turn's text and images, as the list of parts that every dialect has."""

import base64
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from askmesh.errors import UsageError
from askmesh.protocol.chat import Image, Turn

Part = str | Image

_BYTES_ONLY = "an image must be sent as base64 data: nothing on the mesh fetches a URL or a file id"


def turn_of(role: str, parts: Iterable[Part], **fields: Any) -> Turn:
    texts: list[str] = []
    images, size, after_text = [], 0, False
    for part in parts:
        if isinstance(part, str):
            texts.append(f"\n{part}" if after_text else part)
            size += len(texts[-1])
        else:
            images.append(part.model_copy(update={"at": size}))
        after_text = isinstance(part, str)
    role = "system" if role == "developer" else role
    return Turn.model_validate(
        {"role": role, "content": "".join(texts), "images": tuple(images), **fields}
    )


def with_one_system_turn(turns: Sequence[Turn], instructions: str | None = None) -> list[Turn]:
    """Many chat templates allow no more, and only at the start, so a later one is the user's."""
    system = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    text = "\n\n".join(filter(None, [instructions, *system]))
    rest = (
        Turn(role="user", content=turn.content) if turn.role == "system" else turn
        for turn in turns[len(system) :]
    )
    return [*([Turn(role="system", content=text)] if text else ()), *rest]


def parts_of(turn: Turn) -> list[Part]:
    parts: list[Part] = []
    start = 0
    for image in turn.images:
        parts += [turn.content[start : image.at], image]
        start = max(start, image.at)
    return [part for part in (*parts, turn.content[start:]) if part]


def image_from_base64(media_type: str | None, data: str | None, detail: str | None = None) -> Image:
    if data is None:
        raise UsageError(_BYTES_ONLY)
    try:
        decoded = base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise UsageError("an image's data is not base64") from None
    media_type = "image/jpeg" if media_type == "image/jpg" else media_type
    detail = "high" if detail == "original" else detail or "auto"  # which has no bound in tokens
    return Image.model_validate({"media_type": media_type, "data": decoded, "detail": detail})


def image_from_url(url: str | None, detail: str | None) -> Image:
    head, _, data = (url or "").partition(";base64,")
    if not (head.startswith("data:") and data):
        raise UsageError(_BYTES_ONLY)
    return image_from_base64(head.removeprefix("data:").partition(";")[0], data, detail)


def base64_of(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64_of(image)}"


def unsupported_part(kind: str) -> UsageError:
    return UsageError(f"the mesh takes this API's parts for text and images, and not {kind[:80]}")
