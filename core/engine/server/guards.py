"""What every request passes before its route: origin, key, readiness, and the body's size and syntax."""

import codecs
import hashlib
import hmac
import re
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.server.errors import ApiError
from engine.server.options import ServerOptions
from engine.server.status import Status

_PROBES = "/health", "/metrics"
# Pages on this machine, and desktop programs and extensions, which have schemes of their own.
_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(?!https?:)[a-z][a-z0-9+.-]*://.*"
MAX_NESTING = 200
"""The limit of pydantic's parser."""
MAX_PARTS = 2**18
"""Of strings, lists and objects. Building them holds the GIL, so on any thread it halts all streams."""


def add_guards(app: FastAPI, options: ServerOptions, status: Status) -> None:
    app.add_middleware(_Guard, options=options, status=status)
    # Outermost, because a browser asks without the key, and should be able to read a refusal.
    app.add_middleware(
        CORSMiddleware, allow_origin_regex=_origins(options), allow_methods=["*"], allow_headers=["*"]
    )


def _origins(options: ServerOptions) -> str:
    if options.allowed_origins is None:
        return ".*" if options.api_key else _LOCAL_ORIGIN
    return ".*" if "*" in options.allowed_origins else "|".join(map(re.escape, options.allowed_origins))


class _Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, status: Status) -> None:
        self._app, self._status, self._origins = app, status, re.compile(_origins(options))
        self._key_digests = [_digest(key) for key in options.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PROBES:
            return await self._app(scope, receive, send)
        self._status.num_open_calls += 1
        try:
            refusal = self._object_to(Headers(scope=scope))
            return await (refusal.as_response(scope["path"]) if refusal else self._app)(scope, receive, send)
        finally:
            self._status.num_open_calls -= 1

    def _object_to(self, headers: Headers) -> ApiError | None:
        # CORS only keeps a page from reading the answer. Its request would still be carried out.
        if (origin := headers.get("origin")) and not self._origins.fullmatch(origin):
            message = f"Pages of {origin!r:.200} may not call this server. Add it to --allowed-origins."
            return ApiError(message, HTTPStatus.FORBIDDEN)
        if self._key_digests and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            return ApiError(message, HTTPStatus.UNAUTHORIZED)
        if self._status.phase != "serving":
            return ApiError(f"The server is {self._status.phase}.", HTTPStatus.SERVICE_UNAVAILABLE)
        return None

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Anthropic's clients use the second.
        given = map(
            _digest, (key.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        )
        # Digests have one length and all are compared, so the time tells nothing about any key.
        matches = [hmac.compare_digest(each, digest) for each in given for digest in self._key_digests]
        return any(matches)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class JsonRoute(APIRoute):
    """Reads a body as JSON, within limits, and whatever its Content-Type: `curl -d` sends a wrong one."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_as_json


class _JsonRequest(Request):
    async def body(self) -> bytes:
        limit, body = self.app.state.options.max_body_size, bytearray()
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        try:
            async for piece in self.stream():
                body += piece
                if len(body) > limit:
                    raise _too_large(limit)
        except ClientDisconnect:
            raise ApiError("The body broke off.") from None
        self._body = bytes(body).removeprefix(codecs.BOM_UTF8)
        return self._body

    async def json(self) -> Any:
        if _has_too_many_parts(self._body):
            raise ApiError(f"The body has more than {MAX_PARTS:,} strings, lists and objects. Split it.")
        try:
            return from_json(self._body)
        except ValueError as error:
            if "recursion limit" in str(error):
                raise ApiError(f"The body is nested more than {MAX_NESTING} deep.") from None
            raise ApiError(f"The body is not valid JSON in UTF-8: {error}.") from None


def _has_too_many_parts(body: bytes) -> bool:
    if len(body) <= 2 * MAX_PARTS:
        return False
    # Once the escaped ones are gone, every other quote opens a string.
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_PARTS + 2)
    outside = b"".join(pieces[::2])
    return len(pieces) // 2 + outside.count(b"[") + outside.count(b"{") > MAX_PARTS


def _too_large(limit: int) -> ApiError:
    return ApiError(f"The body is above {limit:,} bytes. Send less, or raise --max-body-size.", 413)
