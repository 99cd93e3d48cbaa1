"""What the HTTP servers share."""

import socket

import uvloop
from aiohttp import web


def serve(*routes):
    app = web.Application(client_max_size=2**26)
    app.add_routes(routes)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None, loop=uvloop.new_event_loop())
