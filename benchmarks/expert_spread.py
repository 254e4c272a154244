"""How many experts a layer uses in a step of `engine bench`: random weights can route to the same few.

python benchmarks/expert_spread.py qwen3-30b-a3b
"""

import argparse
import json
import random
import statistics
from collections import defaultdict

from torch import Tensor

from engine import LLM
from engine.bench.measure import generate_exactly
from engine.bench.shapes import model_for
from engine.bench.workload import Workload
from engine.plugin import Apply, Batch, Feature, PluginInfo, Site, Wrapper, hookimpl


class ExpertCounter:
    """A plugin that notes the number of experts in use, by the step's number of tokens."""

    def __init__(self) -> None:
        self.counts: dict[int, list[int]] = defaultdict(list)
        self.vocab_size = 0

    @hookimpl
    def engine_plugin_info(self) -> PluginInfo:
        return PluginInfo(api_version=1, provides=(Feature(name="counter", wanted=lambda settings: True),))

    @hookimpl
    def engine_wrap_site(self, site: Site) -> Wrapper | None:
        if site.kind == "embedding":
            self.vocab_size = site.segments[0].module.rows
        return Wrapper("counter", 0, self.count) if site.kind == "grouped" else None

    def count(self, inner: Apply, x: Tensor, batch: Batch) -> Tensor:
        self.counts[len(batch.routing.experts)].append(len(batch.routing.experts.unique()))
        return inner(x, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a shape that `engine bench` knows, a folder or a hub name")
    parser.add_argument("--hf-overrides", type=json.loads)
    arguments = parser.parse_args()
    counter, workload, rng = ExpertCounter(), Workload(), random.Random(0)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "hf_overrides": arguments.hf_overrides}
    with model_for(arguments.model) as model, LLM(model, plugins=[counter], **options) as llm:
        batch_size = max(workload.batch_sizes)
        for num_prompts, length, step_tokens in [
            (batch_size, workload.prompt_tokens, batch_size),
            (1, workload.prefill_tokens, min(workload.prefill_tokens, llm.plan.max_num_batched_tokens)),
        ]:
            counter.counts.clear()
            generate_exactly(
                llm, [rng.choices(range(counter.vocab_size), k=length) for _ in range(num_prompts)], 10
            )
            mean = statistics.mean(counter.counts[step_tokens])
            print(f"{step_tokens} tokens of {num_prompts} sequences: {mean:.1f} experts in a layer")


if __name__ == "__main__":
    main()
