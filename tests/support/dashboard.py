"""A dashboard on a home, and an agent that stops for approval."""

from contextlib import asynccontextmanager, closing

import aiohttp

from askmesh.doors.dashboard.server import serve
from askmesh.doors.entrance import Entrance
from askmesh.home import Home
from tests.support.model import call

DOUBTFUL = call(
    "finish",
    thought="I am not sure about this, it is only a guess.",
    answer="The total is definitely 42.",
)
"""A model's reply that is flagged for hedging."""


class Viewer:
    def __init__(self, entrance, http):
        self.entrance, self.http = entrance, http

    async def get(self, path, **query):
        async with self.http.get(f"/api/{path}", params=query) as response:
            assert response.status == 200, await response.text()
            return await response.json()


@asynccontextmanager
async def dashboard(home):
    with closing(Entrance()) as entrance:
        headers = {"Authorization": f"Bearer {entrance.token}"}
        async with (
            serve(Home(home), entrance),
            aiohttp.ClientSession(entrance.origin, headers=headers) as http,
        ):
            yield Viewer(entrance, http)
