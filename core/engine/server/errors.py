"""Errors as OpenAI's clients expect them."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException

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


class ApiError(HTTPException):
    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST, param: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.param = param

    def as_dict(self) -> dict[str, Any]:
        kind = HTTPStatus(self.status_code).phrase.replace(" ", "").removesuffix("Error") + "Error"
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.status_code}
        }

    def as_response(self) -> Response:
        return json_response(self.as_dict(), self.status_code, self.headers)


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def translate(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        translated = ApiError(f"{error.detail}. /openapi.json lists the routes.", error.status_code)
        translated.headers = error.headers
        return translated
    if isinstance(error, RequestValidationError):
        return _explain(error.errors()[0])
    if not isinstance(error, EngineError):
        return ApiError("The server failed. Its log says why.", HTTPStatus.INTERNAL_SERVER_ERROR)
    if not isinstance(error, ValueError):
        message = "The server stopped before this request was done." if str(error) == CLOSED else str(error)
        return ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE)
    name = str(error).partition(":")[0]
    return ApiError(str(error), param=name if name in SamplingParams.model_fields else None)


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return translate(error).as_response()

    for kind in (HTTPException, RequestValidationError, EngineError, Exception):
        app.add_exception_handler(kind, respond)


def _explain(problem: Mapping[str, Any]) -> ApiError:
    """Without the value, which may be huge."""
    if not (path := problem["loc"][1:]):
        return ApiError("The body should be a JSON object.")
    return ApiError(f"{'.'.join(map(str, path))}: {reword(problem['msg'])}.", param=str(path[0]))
