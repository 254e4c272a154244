"""Hands a call's plugin arguments, such as `lora_request`, to the plugins that admit requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from engine.api.request import Tickets
from engine.api.sampling_params import SamplingParams
from engine.errors import RequestError, suggest
from engine.plugin import RequestHandler


class Ticketing:
    def __init__(self, handlers: Sequence[RequestHandler[Any, Any]]) -> None:
        self._handlers = handlers
        self.arguments = [handler.argument for handler in handlers]

    def spread(self, arguments: Mapping[str, object], count: int) -> list[dict[str, object]]:
        """The arguments of each prompt."""
        spread: list[dict[str, object]] = [{} for _ in range(count)]
        for name, given in arguments.items():
            values = list(given) if _is_one_each(given) else [given] * count
            if name not in self.arguments and any(value is not None for value in values):
                raise RequestError(_explain_unknown(name, self.arguments))
            if len(values) != count:
                raise RequestError(
                    f"There are {count} prompts but {len(values)} of {name}. Give one, or one each."
                )
            for own, value in zip(spread, values, strict=True):
                own[name] = value
        return spread

    def issue_tickets(self, arguments: Mapping[str, object]) -> Tickets:
        """For one prompt. A handler may read files."""
        tickets = {each.feature: each.admit(arguments.get(each.argument)) for each in self._handlers}
        return {feature: ticket for feature, ticket in tickets.items() if ticket}

    def check(self, arguments: Mapping[str, object]) -> None:
        """Raise whatever a request with these would."""
        self.issue_tickets(*self.spread(arguments, 1))

    def may_block(self, arguments: Mapping[str, object]) -> bool:
        """Whether a plugin could take long to admit the prompts."""
        for handler in self._handlers:
            given = arguments.get(handler.argument)
            if any(map(handler.may_block, given if _is_one_each(given) else [given])):
                return True
        return False


def _explain_unknown(name: str, known: Sequence[str]) -> str:
    hint = suggest(name, known)
    if name in SamplingParams.model_fields:
        return f"{name} is a sampling parameter. Pass SamplingParams({name}=...) after the prompts."
    if not hint and (nearest := suggest(name, SamplingParams.model_fields)):
        hint = f"{nearest} That goes in SamplingParams."
    hint = hint or " Leave it out, or switch on a plugin that reads it."
    return f"Neither this call nor any plugin takes {name}.{hint}"


def _is_one_each(value: object) -> TypeGuard[Iterable[object]]:
    """An array of numbers is one value, such as a vector. An array or a column of objects is not."""
    return isinstance(value, list | tuple) or getattr(getattr(value, "dtype", None), "kind", None) == "O"
