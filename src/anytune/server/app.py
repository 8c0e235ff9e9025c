"""The routes, and the guard that every request passes."""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.resources import files
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from anytune.data.readers.rows import quoted
from anytune.errors import first_line
from anytune.server.address import is_loopback
from anytune.server.models import Served
from anytune.server.requests import ApiError, Body, ChatBody, TextBody
from anytune.server.responses import Reply
from anytune.server.worker import Job, Worker

# The most bytes in a body with its images, and in the bodies of all requests that have not ended.
MOST_BODY_BYTES, MOST_HELD_BYTES = 32 << 20, 512 << 20
# The most completions that may be running or waiting.
MOST_OPEN = 1024
_PAGE = {
    "": ("index.html", "text/html"),
    "page.js": ("page.js", "text/javascript"),
    "page.css": ("page.css", "text/css"),
}
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'none'"
)


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, _HEADERS, "application/json")


async def _error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"{type(error).__name__}: {first_line(error)}.")
    return _json(error.body, error.status)


class Api:
    def __init__(self, models: Sequence[Served], worker: Worker, api_key: str | None) -> None:
        self._models, self._worker, self._api_key, self._created = models, worker, api_key, int(time.time())
        # Templates and tokenizers run here, so that a long prompt does not hold up the streams.
        self._preparer = ThreadPoolExecutor(1, thread_name_prefix="anytune-prompts")
        # Requests with images have a thread of their own: no text waits for them, and one is decoded at a time.
        self._image_preparer = ThreadPoolExecutor(1, thread_name_prefix="anytune-images")
        self._open, self._held, self._watchers = 0, 0, set[asyncio.Task[None]]()
        self.app = app = FastAPI(openapi_url=None)
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, _error)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.text)
        app.get("/reports/{key}")(self.report)
        for path in _PAGE:
            app.get(f"/{path}")(self.page)

    def _guard(self, request: Request, needs_key: bool = True) -> None:
        # Without a key, a page whose own name has been pointed at this machine would pass for the server's.
        if self._api_key is None and not is_loopback(request.url.hostname or ""):
            raise ApiError(
                403, "Without --api-key, the server answers only to the name localhost or a loopback address."
            )
        if (origin := request.headers.get("origin")) and origin.partition("://")[2] != request.headers.get("host"):
            raise ApiError(403, "Pages from other origins cannot call this server.")
        if needs_key and self._api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._api_key.encode()):
                raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _find(self, name: str) -> Served:
        """A model goes by its listed name, and by the one that the command was given."""
        by_name = {x.trained.name: x for x in self._models} | {x.name: x for x in self._models}
        if name not in by_name:
            message = f"There is no model {quoted([name])}, only {quoted(x.name for x in self._models)}."
            raise ApiError(404, message, "model", "model_not_found")
        return by_name[name]

    def _described(self, served: Served) -> dict[str, Any]:
        ours = {"max_model_len": served.engine.longest_row, "is_base": served.is_base}
        ours["takes_images"] = not served.why_no_images
        report = {"report": f"/reports/{served.report_key}" if served.report else None}
        return {"id": served.name, "object": "model", "created": self._created, "owned_by": "anytune", **ours, **report}

    async def models(self, request: Request) -> Response:
        self._guard(request)
        return _json({"object": "list", "data": list(map(self._described, self._models))})

    async def model(self, request: Request, name: str) -> Response:
        self._guard(request)
        return _json(self._described(self._find(name)))

    async def page(self, request: Request) -> Response:
        self._guard(request, needs_key=False)
        name, kind = _PAGE[request.scope["path"][1:]]
        content = (files("anytune.server") / "page" / name).read_bytes()
        return Response(content, 200, _HEADERS | {"Content-Security-Policy": _POLICY}, kind)

    async def report(self, request: Request, key: str) -> Response:
        self._guard(request, needs_key=False)
        for served in self._models:
            if secrets.compare_digest(key.encode(), served.report_key.encode()) and (file := served.report):
                # A run may come from anyone, and its page must not read this origin's.
                return FileResponse(file, headers=_HEADERS | {"Content-Security-Policy": "sandbox"})
        raise ApiError(404, "There is no such report.")

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatBody)

    async def text(self, request: Request) -> Response:
        return await self._complete(request, TextBody)

    def _reserve(self, completions: int) -> None:
        if self._open + completions > MOST_OPEN:
            raise ApiError(429, f"The queue is full, at {MOST_OPEN:,} completions. Try again later.", code="queue_full")
        self._open += completions

    async def _content(self, request: Request, held: ExitStack) -> bytes:
        """The body, whose bytes count against the server's limit until `held` closes."""
        content, size = bytearray(), 0

        @held.callback
        def release() -> None:
            self._held -= size

        try:
            async for part in request.stream():
                if size + len(part) > MOST_BODY_BYTES:
                    raise ApiError(413, f"The body has more than {MOST_BODY_BYTES:,} bytes, which is the limit.")
                if self._held + len(part) > MOST_HELD_BYTES:
                    message = f"The queue is full, at {MOST_HELD_BYTES:,} bytes. Try again later."
                    raise ApiError(429, message, code="queue_full")
                content += part
                size, self._held = size + len(part), self._held + len(part)
        except ClientDisconnect as error:
            raise ApiError(400, "The client left.") from error
        return bytes(content)

    async def _complete(self, request: Request, kind: type[Body]) -> Response:
        self._guard(request)
        run = asyncio.get_running_loop().run_in_executor
        with ExitStack() as held:
            self._reserve(1)
            try:
                body = kind.read(await self._content(request, held))
                served, has_images = self._find(body.model), await run(self._preparer, body.has_images)
                asked = await run(self._image_preparer if has_images else self._preparer, body.asked, served)
            finally:
                self._open -= 1
            self._reserve(len(asked.requests))
            self._worker.submit(job := Job(served.engine, asked.requests))
            self._watchers.add(watcher := asyncio.create_task(self._free_at_end(request, job, held.pop_all())))
        watcher.add_done_callback(self._watchers.discard)
        reply = Reply(served, body, asked, job)
        if body.stream:
            return StreamingResponse(reply.events(), 200, _HEADERS, "text/event-stream")
        return _json(await reply.whole())

    async def _free_at_end(self, request: Request, job: Job, held: ExitStack) -> None:
        """The next message after a body is a disconnect: when the client leaves, or when the response is complete."""
        try:
            await request.receive()
        finally:
            self._open -= len(job.requests)
            held.close()
            self._worker.cancel(job)


def serve(
    models: Sequence[Served], listener: socket.socket, api_key: str | None, goes_on: Callable[[], bool] = lambda: True
) -> None:
    """Answer requests until Ctrl-C, or until `goes_on` is false.

    The engines stay in the calling thread, which loaded the models: a second thread would start a second OpenMP pool.
    """
    worker = Worker()
    config = uvicorn.Config(Api(models, worker, api_key).app, log_level="error", lifespan="off", proxy_headers=False)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="anytune-http", daemon=True)
    thread.start()
    try:
        worker.run(lambda: thread.is_alive() and goes_on())
    finally:
        server.should_exit = server.force_exit = True
        thread.join(timeout=2)
