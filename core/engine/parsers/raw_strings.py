"""Lexemes for strings that stand between markers as they are, with nothing escaped."""

from engine.parsers.lark import ANY_TEXT, find_fault
from engine.parsers.patterns import match_whole
from engine.parsers.schemas import Schema, ToolSchema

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


def write_raw_string(schema: ToolSchema, node: Schema) -> str:
    demands = []
    for keyword in ("minLength", "maxLength", "pattern", "format"):
        if keyword in node:
            regex = _write_regex(keyword, node)
            if regex is None or find_fault(f"/{regex}/"):
                schema.pass_over(keyword)
            else:
                demands.append(f"/{regex}/")
    return f"({' & '.join(demands)})" if demands else ANY_TEXT


def _write_regex(keyword: str, node: Schema) -> str | None:
    from llguidance import regex_to_lark

    match keyword:
        case "minLength":
            return f"(?s:.{{{node[keyword]},}})"
        case "maxLength":
            return f"(?s:.{{0,{node[keyword]}}})"
        case "format":
            return _FORMATS.get(node[keyword])
        case _:
            whole = match_whole(node[keyword])
            return whole and regex_to_lark(whole, use_ascii="dw")
