"""The load that `engine bench serve` puts on a server. The names of its options are vLLM's."""

import math
import random
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from engine.plugin.options import JsonObject, Options, Text

# Each is one token in most vocabularies. Unlike token ids, text suits every server.
WORDS = """
    about after again air also animal answer any around back because before big book both call came can change
    city close come could country day different does down each earth end even every eye face family far father
    find first follow food form found give good great group hand hard have head help here high home house idea
    just keep kind know land large last learn letter life light line little long look made make many might
    most mother move much must name near need never next night number often old only open other over own page
""".split()  # noqa: SIM905


class Traffic(Options):
    base_url: Text = Field("http://127.0.0.1:8000", pattern="^https?://")
    """Of any server that speaks OpenAI's API."""
    endpoint: Literal["/v1/completions", "/v1/chat/completions"] = "/v1/completions"
    """The route to call."""
    model: Text | None = None
    """Unset, the first that the server lists."""
    api_key: Text | None = Field(None, pattern="^[ -~]+$", repr=False, exclude=True)
    """If the server wants one."""
    num_prompts: PositiveInt = 1024
    """The requests to time."""
    num_warmups: NonNegativeInt = 1
    """The requests to send before those."""
    max_concurrency: PositiveInt = 256
    """The most requests under way at once."""
    request_rate: float = Field(float("inf"), gt=0, allow_inf_nan=True, exclude_if=math.isinf)
    """Requests per second, at random times. At inf, each is sent as soon as there is room."""
    random_input_len: PositiveInt = 128
    """The words of a prompt, each about one token."""
    random_output_len: PositiveInt = 128
    """The tokens to generate for each."""
    ignore_eos: bool = True
    """Ask for just that many. OpenAI's own API refuses this."""
    extra_body: JsonObject = Field(default_factory=dict)
    """More fields for each request, such as a response_format."""
    seed: int | None = None
    """Of the prompts. A run with an earlier one's seed may hit the server's prefix cache."""
    timeout: PositiveFloat = 600
    """Seconds of silence after which a request has failed."""

    def make_prompt(self, rng: random.Random) -> str:
        return " ".join(rng.choices(WORDS, k=self.random_input_len))
