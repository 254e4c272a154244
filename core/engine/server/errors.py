"""Errors as OpenAI's and Anthropic's clients expect them."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from engine.api.admission import TOO_LONG
from engine.api.front import CLOSED
from engine.api.sampling_params import SamplingParams
from engine.errors import EngineError
from engine.plugin.options import reword

_RETRY_LATER = {"Retry-After": "1"}
_HEADERS: Mapping[int, Mapping[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: _RETRY_LATER,
    HTTPStatus.SERVICE_UNAVAILABLE: _RETRY_LATER,
    # OpenAI's clients would send it twice more, and it may be what brought down a worker.
    HTTPStatus.INTERNAL_SERVER_ERROR: {"X-Should-Retry": "false"},
}
_ANTHROPIC_TYPES: Mapping[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


class ApiError(HTTPException):
    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST, param: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.param = param

    def as_dict(self) -> dict[str, Any]:
        kind = HTTPStatus(self.status_code).phrase.replace(" ", "").removesuffix("Error") + "Error"
        # On this code Codex compacts its conversation.
        code = "context_length_exceeded" if self.detail.startswith(TOO_LONG) else str(int(self.status_code))
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": code}}

    def as_anthropic(self) -> dict[str, Any]:
        # On these words Claude Code compacts its conversation.
        message = f"{self.detail} (prompt is too long)" if self.detail.startswith(TOO_LONG) else self.detail
        kind = _ANTHROPIC_TYPES.get(self.status_code, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def as_response(self, path: str) -> Response:
        content = self.as_anthropic() if path.startswith("/v1/messages") else self.as_dict()
        return json_response(content, self.status_code, self.headers)


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def translate(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        hint = "/openapi.json lists the routes."
        if error.status_code == HTTPStatus.NOT_FOUND:
            hint += " The base URL ends in /v1 for OpenAI's clients, and has no /v1 for Anthropic's."
        translated = ApiError(f"{error.detail}. {hint}", error.status_code)
        translated.headers = error.headers
        return translated
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        return explain_invalid(problem["loc"][1:], problem["msg"])
    if not isinstance(error, EngineError):
        return ApiError("The server failed. Its log says why.", HTTPStatus.INTERNAL_SERVER_ERROR)
    if not isinstance(error, ValueError):
        message = "The server stopped before this request was done." if str(error) == CLOSED else str(error)
        return ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE)
    name = str(error).partition(":")[0].partition(".")[0]
    return ApiError(str(error), param=name if name in SamplingParams.model_fields else None)


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return translate(error).as_response(request.scope["path"])

    for kind in (HTTPException, RequestValidationError, EngineError, Exception):
        app.add_exception_handler(kind, respond)


def explain_invalid(path: Sequence[object], message: str) -> ApiError:
    """Without the value, which may be huge."""
    if not path:
        return ApiError("The body should be a JSON object.")
    return ApiError(f"{'.'.join(map(str, path))}: {reword(message)}.", param=str(path[0]))
