"""Where the server is in its life. The main thread moves it on, and the event loop's reads it."""

from dataclasses import dataclass
from typing import Literal

from engine.server.service import Service


@dataclass
class Status:
    phase: Literal["starting", "serving", "stopping"] = "starting"
    service: Service | None = None
    """From when the model is loaded."""
    num_open_calls: int = 0
