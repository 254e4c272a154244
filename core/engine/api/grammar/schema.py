"""What llguidance does not do for a JSON schema."""

from collections.abc import Iterator

from engine.errors import RequestError
from engine.parsers.json_grammar import find_inexact
from engine.parsers.schemas import Schema, look_up


def close_objects(schema: Schema) -> None:
    """Rule out unlisted properties. Schemas that describe one object together would rule out each other's."""
    parts = list(_walk(schema))
    joint = {id(part) for part, is_joint in parts if is_joint}
    for part, _ in parts:
        if "properties" in part and id(part) not in joint:
            part.setdefault("additionalProperties", False)


def check_constants(schema: Schema) -> None:
    if value := find_inexact([part.get(key) for part, _ in _walk(schema) for key in ("const", "enum")]):
        raise RequestError(f"The schema's constant {value!s:.40} is beyond 2**53. Make it a string.")


def _walk(root: Schema) -> Iterator[tuple[Schema, bool]]:
    """Each schema that is used, and whether another describes the same value there."""
    pending: list[tuple[object, bool]] = [(root, False)]
    seen = set()
    while pending:
        part, is_joint = pending.pop()
        if not isinstance(part, dict) or (id(part), is_joint) in seen:
            continue
        seen.add((id(part), is_joint))
        joined, reference = _listed(part, "allOf"), str(part.get("$ref"))
        if reference.startswith("#/") and (target := look_up(root, reference)):
            joined.append(target)
        is_joint |= len(joined) + len(part.keys() & {"properties", "anyOf", "oneOf"}) > 1
        yield part, is_joint
        pending += [(each, is_joint) for each in (*joined, *_listed(part, "anyOf", "oneOf"))]
        pending += [(each, False) for each in _listed(part, "items", "prefixItems", "additionalProperties")]
        for named in _listed(part, "properties", "patternProperties"):
            pending += [(each, False) for each in named.values()] if isinstance(named, dict) else []


def _listed(part: Schema, *keys: str) -> list[object]:
    values = [part[key] for key in keys if key in part]
    return [each for value in values for each in (value if isinstance(value, list) else [value])]
