"""Puts the routes and their guards together."""

from fastapi import FastAPI

import engine
from engine.server import adapters
from engine.server.errors import handle_errors
from engine.server.guards import add_guards
from engine.server.metrics import create_registry
from engine.server.options import ServerOptions
from engine.server.routes import chat, completions, messages, models, probes, responses, tokens
from engine.server.status import Status


def create_app(options: ServerOptions, status: Status) -> FastAPI:
    app = FastAPI(
        title="engine",
        version=engine.__version__,
        # These pages would fetch their scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        # It costs time on each request, and could carry prompts off.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.options, app.state.status, app.state.registry = options, status, create_registry(status)
    for routes in (chat, completions, responses, messages, models, adapters, tokens, probes):
        app.include_router(routes.router)
    handle_errors(app)
    add_guards(app, options, status)
    return app
