"""An HTTP server on loopback that answers every request with one handler."""

from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def website(handler):
    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def refusing(status, reason):
    async def handler(request):
        await request.read()
        return web.Response(status=status, headers={"X-Reason": reason})

    return website(handler)
