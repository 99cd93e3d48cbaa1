"""The least that a blob server can do: check an upload's hash, keep it on disk, send it back."""

import hashlib
from pathlib import Path

from aiohttp import web

from scripts.benchmarks.servers.web import serve


async def save(stream, path):
    """Gives the SHA-256 of what it wrote."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        async for chunk, _ in stream.iter_chunks():
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


async def put(request):
    name = request.match_info["name"]
    return web.Response(status=200 if await save(request.content, Path(name)) == name else 400)


async def get(request):
    return web.FileResponse(request.match_info["name"])


if __name__ == "__main__":
    serve(web.put("/{name:[0-9a-f]{64}}", put), web.get("/{name:[0-9a-f]{64}}", get))
