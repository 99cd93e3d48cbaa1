"""A job's reply, sent whole or as a stream, by the writer of the caller's dialect."""

from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from pydantic_core import to_json

from askmesh.dialects.draft import Draft
from askmesh.dialects.json_shapes import Members
from askmesh.dialects.reply_writer import Head, ReplyWriter
from askmesh.errors import AskmeshError, Invalid
from askmesh.frontends.errors import RequestRefused, refused_for
from askmesh.frontends.gateway.job import RequestJob
from askmesh.protocol.chat import Reply

OnReply = Callable[[Reply, Members], None]
"""Is told a reply, and its whole JSON, before the caller has the end of it."""

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def answer(job: RequestJob, writer: ReplyWriter, on_reply: OnReply) -> web.Response:
    reply = await job.reply()
    writer.head = Head(job.id, reply.model, job.created)
    try:
        whole = writer.finish(reply)
    except Invalid as error:
        raise RequestRefused(502, "model", error.message, was_paid=True) from None
    on_reply(reply, whole)
    return web.Response(body=to_json(whole), content_type="application/json")


class Stream:
    """Opens only with its first words, so that a job that cannot start gets a true status."""

    def __init__(
        self, request: web.Request, job: RequestJob, writer: ReplyWriter, model: str
    ) -> None:
        self._request = request
        self._job = job
        self._writer = writer
        self._model = model
        self._response = web.StreamResponse(headers=_STREAM_HEADERS)

    async def serve(self, on_reply: OnReply) -> web.StreamResponse:
        with suppress(ConnectionError):
            try:
                await self._follow()
                self._finish(await self._job.reply(), on_reply)
            except AskmeshError as error:
                if not self._response.prepared:
                    raise
                self._writer.fail(refused_for(error).error)
            await self._response.prepare(self._request)
            await self._response.write_eof(self._writer.take())
        return self._response

    async def _follow(self) -> None:
        heard, events = Draft(), self._job.events
        while event := await events.get():
            if event.type == "started":  # after a seller's death, another begins from the top
                heard = Draft()
            elif event.type == "model":
                self._model = event.text
            heard.add(event.type, event.text)
            if events.empty():
                self._name_reply()
                self._writer.advance(heard)
                if data := self._writer.take():
                    await self._response.prepare(self._request)
                    await self._response.write(data)

    def _finish(self, reply: Reply, on_reply: OnReply) -> None:
        if not self._writer.written.leads_to(Draft.of(reply.turn)):
            problem = "the job began again, and its answer differs from the start"
            raise RequestRefused(502, "model", problem)
        self._model = reply.model
        self._name_reply()
        on_reply(reply, self._writer.finish(reply))

    def _name_reply(self) -> None:
        if not self._response.prepared:
            self._writer.head = Head(self._job.id, self._model, self._job.created)
