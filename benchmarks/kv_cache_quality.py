"""How far an FP8 KV cache moves a model's predictions from those with an unquantized one.

    python benchmarks/kv_cache_quality.py [MODEL] [--text FILE]

The text is cut into passages, and each is read from an empty context. By default it is the part of Python's
language reference that comes with the interpreter.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoTokenizer

from engine import LLM, SamplingParams
from engine.plugin import Apply, Batch, Feature, PluginInfo, Site, Wrapper, hookimpl

FP8_TYPES = "fp8_e4m3", "fp8_e5m2"
TOPICS = "objects", "execmodel", "types", "import", "compound"


class LogitRecorder:
    """A plugin, because whole distributions are too many to return as logprobs."""

    def __init__(self) -> None:
        self.logits: dict[int, Tensor] = {}

    @hookimpl
    def engine_plugin_info(self) -> PluginInfo:
        return PluginInfo(api_version=1, provides=(Feature(name="recorder", wanted=lambda settings: True),))

    @hookimpl
    def engine_wrap_site(self, site: Site) -> Wrapper | None:
        return Wrapper("recorder", 0, self._record) if site.kind == "head" else None

    def _record(self, head: Apply, x: Tensor, batch: Batch) -> Tensor:
        logits, positions = head(x, batch), batch.layout.positions[batch.output_rows]
        self.logits.update(zip(positions.tolist(), logits.float().cpu(), strict=True))
        return logits


def predict(options: argparse.Namespace, kv_cache_dtype: str, passages: list[list[int]]) -> Tensor:
    """The logprobs of every token that could follow each but the last of a passage."""
    recorder, rows = LogitRecorder(), []
    settings = {"device": options.device, "dtype": options.dtype, "max_model_len": options.context + 1}
    settings |= {"enforce_eager": True, "enable_prefix_caching": False}
    with LLM(options.model, kv_cache_dtype=kv_cache_dtype, plugins=[recorder], **settings) as llm:
        for passage in passages:
            recorder.logits.clear()
            llm.generate([passage], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
            rows += [recorder.logits[position].log_softmax(0) for position in range(len(passage) - 1)]
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--context", type=int, default=1024, help="tokens in a passage")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()

    text = options.text.read_text() if options.text else "\n".join(topics[name] for name in TOPICS)
    tokens = AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    if len(tokens) < (wanted := options.context * options.passages):
        parser.error(f"the text has {len(tokens):,} tokens, and the passages need {wanted:,}")
    passages = torch.tensor(tokens[:wanted]).view(options.passages, options.context)
    following = passages[:, 1:].reshape(-1, 1)

    def perplexity(logprobs: Tensor) -> str:
        return f"perplexity {(-logprobs.gather(1, following).mean()).exp():.3f}"

    exact = predict(options, "auto", passages.tolist())
    print(f"{len(exact):,} predictions, {perplexity(exact)} unquantized")
    for name in FP8_TYPES:
        rounded = predict(options, name, passages.tolist())
        divergence = torch.stack([p.exp() @ (p - q) for p, q in zip(exact, rounded, strict=True)])
        agreement = (exact.argmax(1) == rounded.argmax(1)).float().mean()
        print(
            f"{name}: mean KL divergence {divergence.mean():.5f} nats, 99th percentile "
            f"{divergence.quantile(0.99):.4f}, top-1 agreement {agreement:.1%}, {perplexity(rounded)}"
        )


if __name__ == "__main__":
    main()
