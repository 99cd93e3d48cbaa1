"""A result, cut down to what a model can read."""

import base64
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from mcp.types import ImageContent

from askmesh.limits import KIB, MIB
from askmesh.protocol.abridge import cut_if_text, first_names
from askmesh.protocol.results import Result

MAX_TEXT_CHARS = 32 * KIB
MAX_LISTED = 8  # files, and flags
MAX_IMAGE_BYTES = MIB

_IMAGES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg"}


def result_fields(result: Result) -> dict[str, Any]:
    flags = (flag for job in result.walk() for step in job.trace for flag in step.flags)
    files = {
        name: cut_if_text(data, MAX_TEXT_CHARS)
        for name, data in islice(result.files.items(), MAX_LISTED)
    }
    return {
        "id": result.id,
        "status": result.status,
        "error": result.error and result.error.model_dump(),
        "output": cut_if_text(result.output, MAX_TEXT_CHARS),
        "output_sha256": result.output_sha256,
        "is_cut": result.is_cut,
        "stderr": cut_if_text(result.stderr, MAX_TEXT_CHARS),
        "files": files,
        "files_left_out": len(result.files) - len(files),
        "deleted": first_names(result.changes.deleted, MAX_LISTED) if result.changes else "",
        "flags": [f"{flag.detector}: {flag.reason}" for flag in islice(flags, MAX_LISTED)],
        "fuel_used": result.fuel_used,
        "cost_msat": result.cost_msat,
    }


def images_of(result: Result) -> list[ImageContent]:
    return [
        ImageContent(type="image", data=base64.b64encode(data).decode(), mime_type=kind)
        for name, data in islice(result.files.items(), MAX_LISTED)
        if (kind := _IMAGES.get(PurePosixPath(name).suffix.lower()))
        and len(data) <= MAX_IMAGE_BYTES
    ]
