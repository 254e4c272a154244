"""What monitors read. None of it waits for the worker."""

from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

import engine
from engine.server.errors import json_response
from engine.server.status import Status

router = APIRouter()


@router.get("/health")
@router.head("/health")
async def report_health(request: Request) -> Response:
    status: Status = request.app.state.status
    report: dict[str, Any] = {"status": status.phase}
    if status.service:
        health, stats = asdict(status.service.llm.get_health()), status.service.llm.get_stats()
        state = health.pop("state")
        report = {"status": state if status.phase == "serving" else status.phase, **health}
        report |= {"steps": stats.num_steps, "seconds_since_progress": round(stats.seconds_since_progress, 3)}
    return json_response(
        report, HTTPStatus.OK if report["status"] == "ready" else HTTPStatus.SERVICE_UNAVAILABLE
    )


@router.get("/metrics")
async def report_metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/version")
async def report_version() -> dict[str, str]:
    return {"version": engine.__version__}
