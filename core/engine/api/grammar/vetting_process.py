"""A process that compiles grammars only to see whether it survives them. It speaks lines of JSON."""

import json
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from engine.api.grammar.gbnf import is_gbnf, write_as_lark
from engine.api.grammar.matchers import explain_error, make_matcher, make_tokenizer

MAX_SECONDS = 3
"""Of processor time, so that a busy machine refuses no more than an idle one."""
_MAX_BYTES = 2 * 2**30
# Less than any thread of the front has.
_STACK_BYTES = 2**20


class Verdict(NamedTuple):
    lark: str = ""
    error: str = ""
    """As part of a sentence."""
    seconds: float = 0
    """That compiling the Lark took."""


def _try(tokenizer: LLTokenizer, text: str) -> Verdict:
    try:
        lark = write_as_lark(text) if is_gbnf(text) else text
    except Exception as error:
        return Verdict(error=explain_error(str(error)))
    # By itself, so that errors have its own line numbers.
    if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark), tokenizer):
        return Verdict(error=explain_error(problem))
    started_at = time.thread_time()
    make_matcher(tokenizer, lark)
    return Verdict(lark, seconds=time.thread_time() - started_at)


def _main() -> None:
    for limit, value in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_BYTES):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    size, pieces, special_ids, end_ids = json.loads(sys.stdin.readline())
    tokens = [b""] * size
    for token_id, piece in pieces:
        tokens[token_id] = bytes.fromhex(piece)
    tokenizer = make_tokenizer(tokens, special_ids, end_ids)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin:
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            print(json.dumps(thread.submit(_try, tokenizer, json.loads(line)).result()), flush=True)


if __name__ == "__main__":
    _main()
