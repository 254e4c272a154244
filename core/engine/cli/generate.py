"""`engine generate`: one prompt streams as text; more give a line of JSON each, as they finish."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from engine.api.outputs import RequestOutput
from engine.api.sampling_params import RequestOutputKind, with_defaults
from engine.cli import flags
from engine.cli.printing import print_stream
from engine.cli.prompt_file import Entry, read_entries
from engine.errors import OptionError, RequestError
from engine.plugin.options import user_path

if TYPE_CHECKING:
    from engine.api.front import Front
    from engine.api.request import Request
    from engine.plugin.host import PluginHost

_DEFAULT_MAX_TOKENS = 256
_THINKING = "reasoning", "num_reasoning_tokens"


def configure(parser: argparse.ArgumentParser, host: PluginHost) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", action="append", metavar="TEXT", help="A prompt. May be repeated.")
    source.add_argument(
        "-i", "--input", metavar="FILE", help="Text or JSON Lines, a prompt a line; - for stdin."
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="Write JSON Lines here instead of to stdout.")
    parser.add_argument("--json", action="store_true", help="Write JSON Lines even for one prompt.")
    parser.add_argument("--chat", action="store_true", help="Send each prompt as a user's message.")
    flags.add_sampling_flags(parser, _DEFAULT_MAX_TOKENS)
    flags.add_engine_flags(parser, host)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options, sampling = flags.engine_options(arguments), flags.sampling_values(arguments)
    if arguments.prompt:
        entries = [Entry(number, {"prompt": text}) for number, text in enumerate(arguments.prompt, start=1)]
    else:
        entries = read_entries(arguments.input)
    destination = _check_destination(arguments.output, arguments.input)
    wants_records = arguments.json or arguments.input or destination or sampling.keys() & flags.NOT_PLAIN_TEXT

    from engine.api.front import Front

    with arguments.host.hooks() as hooks:
        keys = {key for entry in entries for key in entry.candidates}
        expected = {key: () for key in keys if hooks.engine_expect_argument(name=key) is not None}
    with closing(Front(options, arguments.plugins, "uni", expected)) as front:
        taken = {*expected, *front.ticketing.arguments}
        for entry in entries:
            # In lists, or a value that is one would be spread over the prompts.
            entry.plugin_arguments = {key: [value] for key, value in entry.candidates.items() if key in taken}
        if len(entries) == 1 and not wants_records:
            print_stream(
                front.run([_admit(front, entries[0], sampling, arguments.chat, RequestOutputKind.DELTA)])
            )
            return 0
        # Opened only now, so that a failed start leaves earlier results alone.
        with destination.open("w", encoding="utf-8") if destination else nullcontext(sys.stdout) as file:
            num_failed = _run_batch(front, entries, sampling, arguments.chat, file)
    if num_failed:
        print(f"engine: {num_failed} of {len(entries)} prompts failed; see their 'error'.", file=sys.stderr)
    return 1 if num_failed else 0


def _check_destination(output: str | None, source: str | None) -> Path | None:
    if output in (None, "-"):
        return None
    path = user_path(str(output))
    if source not in (None, "-") and path.exists() and path.samefile(user_path(str(source))):
        raise OptionError(f"--output {path} would overwrite the prompts. Name another file.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OptionError(f"--output {path} cannot be written. Name a file in a folder that exists.")
    return path


def _admit(
    front: Front, entry: Entry, sampling: dict[str, Any], as_chat: bool, kind: RequestOutputKind | None
) -> Request:
    if entry.error:
        raise RequestError(entry.error)
    prompt, chat = entry.prompt, entry.chat
    if as_chat and "prompt" in prompt and "prompt_token_ids" not in prompt:
        chat = {"messages": [{"role": "user", "content": prompt["prompt"]}], **chat}
    if "messages" in chat:
        prompt = {**prompt, **front.render_chat(**chat)}
    elif chat:
        raise RequestError(f"{', '.join(chat)} needs a conversation. Give 'messages', or pass --chat.")
    params = with_defaults(front.admission.defaults, sampling | entry.sampling, _DEFAULT_MAX_TOKENS)
    return front.admission.admit(
        [prompt], params, default_kind=kind, plugin_arguments=entry.plugin_arguments
    )[0]


def _run_batch(
    front: Front, entries: list[Entry], sampling: dict[str, Any], as_chat: bool, file: TextIO
) -> int:
    from engine.api.progress import with_progress

    requests, entry_of, num_failed = [], {}, 0
    for entry in entries:
        try:
            requests.append(_admit(front, entry, sampling, as_chat, kind=None))
            entry_of[requests[-1].request_id] = entry
        except RequestError as error:
            num_failed += 1
            _write(file, entry, {"error": str(error)})
    # On one terminal, a bar and the results would write over each other.
    for output in with_progress(
        front.run(requests), len(requests), sys.stderr.isatty() and not file.isatty()
    ):
        record = _record(output)
        num_failed += "error" in record
        _write(file, entry_of[output.request_id], record)
    return num_failed


def _record(output: RequestOutput) -> dict[str, Any]:
    fields = asdict(output)
    choices = [
        {key: value for key, value in each.items() if (value if key in _THINKING else value is not None)}
        for each in fields["outputs"]
    ]
    record: dict[str, Any] = {"outputs": choices}
    if output.prompt_logprobs is not None:
        record |= {"prompt_token_ids": output.prompt_token_ids, "prompt_logprobs": fields["prompt_logprobs"]}
    errors = [choice.stop_reason for choice in output.outputs if choice.finish_reason == "error"]
    return {**record, "error": errors[0]} if errors else record


def _write(file: TextIO, entry: Entry, result: dict[str, Any]) -> None:
    record = {"line": entry.line, **entry.prompt, **entry.chat}
    record |= {"extra": entry.extra} if entry.extra else {}
    # JSON has no infinities, which a ruled-out token's logprob is.
    finite = json.loads(json.dumps(record | result), parse_constant=lambda _: None)
    line = json.dumps(finite, ensure_ascii=False).encode("utf-8", "backslashreplace").decode()
    print(line if (file.encoding or "").lower() == "utf-8" else json.dumps(finite), file=file, flush=True)
