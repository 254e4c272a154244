"""Lexemes for strings that stand between markers as they are, with nothing escaped."""

from engine.parsers.lark import ANY_TEXT, either, excluding, find_fault
from engine.parsers.patterns import largest_count, match_whole
from engine.parsers.schemas import Schema, ToolSchema

_LARGEST_CHEAP_COUNT = 32
"""Beside a `~`, each unit of a count takes up to 1% of the work that llguidance allows for a mask."""
_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29|([02468][048]|[13579][26])00-02-29"
)
_HOUR_AND_MINUTE = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR_AND_MINUTE})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def write_raw_string(schema: ToolSchema, node: Schema, marker: str, ending_early: str) -> str:
    """The strings of this schema, but for those in which the marker would be taken for their end."""
    bounds = {keyword: node[keyword] for keyword in ("minLength", "maxLength") if keyword in node}
    if not schema.tool.is_strict:
        bounds = {keyword: bound for keyword, bound in bounds.items() if bound <= _LARGEST_CHEAP_COUNT}
    regexes = {}
    if bounds:
        counts = f"{bounds.get('minLength', 0)},{bounds.get('maxLength', '')}"
        regexes["maxLength" if "maxLength" in bounds else "minLength"] = f"(?s:.{{{counts}}})"
    demands = _keep_supported(schema, regexes | _describe_content(node))
    strings = f"({' & '.join(f'/{regex}/' for regex in demands) or ANY_TEXT})"
    if all(largest_count(regex) <= _LARGEST_CHEAP_COUNT for regex in demands):
        return excluding(strings, [ending_early])
    # This needs no `~`, but also rules out harmless strings that have all of the marker's signs.
    signs = sorted({sign for sign in marker if not sign.isalpha()})
    return f"({strings} & {either(f'/[^{_escape(sign)}]*/' for sign in signs)})"


def _describe_content(node: Schema) -> dict[str, str | None]:
    from llguidance import regex_to_lark

    regexes = {}
    if "format" in node:
        regexes["format"] = _FORMATS.get(node["format"])
    if "pattern" in node:
        whole = match_whole(node["pattern"])
        regexes["pattern"] = whole and regex_to_lark(whole, use_ascii="dw")
    return regexes


def _keep_supported(schema: ToolSchema, regexes: dict[str, str | None]) -> list[str]:
    supported = []
    for keyword, regex in regexes.items():
        if regex is None or find_fault(f"/{regex}/"):
            schema.pass_over(keyword)
        else:
            supported.append(regex)
    return supported


def _escape(sign: str) -> str:
    return rf"\x{ord(sign):02x}"
