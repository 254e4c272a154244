"""How many tokens a step yields on real text, with drafts of a fixed length.

python benchmarks/draft_acceptance.py chat --config '{"method": "self"}'
python benchmarks/draft_acceptance.py edit --config '{"method": "ngram"}'
"""

import argparse
import inspect
import itertools
import json
import textwrap
import time
from collections import Counter
from pathlib import Path

from engine import LLM, SamplingParams

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper who finds a map.",
    "Explain how a hash table works, and when not to use one.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What should I pack for three days of hiking in autumn?",
    "Write a polite email that asks a landlord to repair the heating.",
    "A train covers 180 km in 2.5 hours. How long does it need for 450 km? Show your steps.",
    "Compare living in a city with living in a village.",
    "What caused the French Revolution?",
    "Give me a recipe for lentil soup.",
    "How do vaccines train the immune system?",
    "Write a SQL query for the five customers who have spent the most, and explain it.",
]


def list_edits() -> list[str]:
    """Functions of Python's own library, and paragraphs of this project's licence."""
    functions = (
        textwrap.dedent,
        textwrap.indent,
        textwrap.shorten,
        inspect.cleandoc,
        inspect.getdoc,
        inspect.unwrap,
    )
    page = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
    paragraphs = [
        " ".join(each.split()) for each in page.split("\n\n") if 200 < len(each) < 700 and " the " in each
    ]
    return [
        *(
            f"Add type hints to this function:\n\n```python\n{inspect.getsource(each)}```"
            for each in functions
        ),
        *(
            f"Correct the spelling of this text:\n\n{each.replace(' the ', ' teh ')}"
            for each in paragraphs[:6]
        ),
    ]


def chats_for(task: str) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in (QUESTIONS if task == "chat" else list_edits())]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", choices=["chat", "edit"])
    parser.add_argument("--config", type=json.loads, required=True, help="speculative_config, as JSON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[3, 7, 15, 31])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7])
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--timed", action="store_true", help="compare speeds instead")
    return parser.parse_args()


def count_tokens_a_step(arguments: argparse.Namespace, length: int) -> None:
    config = arguments.config | {"num_speculative_tokens": length, "adaptive": False}
    offloaded = 1000 if config.get("method") == "self" else 0
    # So many sequences that each has room for its whole draft.
    options = {"cpu_offload_gb": offloaded, "max_num_seqs": 128 // (length + 1)}
    with LLM(arguments.model, speculative_config=config, **options) as llm:
        for temperature in arguments.temperatures:
            params = SamplingParams(temperature=temperature, max_tokens=arguments.max_tokens, seed=0)
            outputs = llm.chat(chats_for(arguments.task), params, use_tqdm=False)
            # The first token comes with the prompt.
            tokens = sum(len(output.outputs[0].token_ids) - 1 for output in outputs)
            steps = tokens - sum(output.num_accepted_draft_tokens for output in outputs)
            print(
                f"Drafts of {length} at {temperature}: {tokens / steps:.2f} tokens a step, of {tokens}",
                flush=True,
            )


def time_conversations(arguments: argparse.Namespace) -> None:
    """One at a time, greedily and in turns, with lengths that adapt."""
    params, totals = SamplingParams(temperature=0, max_tokens=arguments.max_tokens), Counter()
    with LLM(arguments.model) as plain, LLM(arguments.model, speculative_config=arguments.config) as drafting:
        for chat, llm in itertools.product(chats_for(arguments.task), (plain, drafting)):
            stream = llm.stream([llm.render_chat(chat)], params)
            next(stream)
            start = time.perf_counter()
            totals[llm, "tokens"] += sum(len(output.outputs[0].token_ids) for output in stream)
            totals[llm, "seconds"] += time.perf_counter() - start
    usual, rate = (totals[llm, "tokens"] / totals[llm, "seconds"] for llm in (plain, drafting))
    print(f"{usual:.1f} tokens/s without, and {rate:.1f} with: {rate / usual:.2f} times as many")


def main() -> None:
    arguments = parse_arguments()
    if arguments.timed:
        time_conversations(arguments)
    else:
        for length in arguments.lengths:
            count_tokens_a_step(arguments, length)


if __name__ == "__main__":
    main()
