"""Seconds from starting a process to its first answer, on a safetensors checkpoint of a named shape.

python benchmarks/start_up.py llama-3-8b [FORMAT]
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from engine.bench.shapes import model_for
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up

_ANSWER = """
import sys, engine
llm = engine.LLM(sys.argv[1])
llm.generate("1 2 3", use_tqdm=False)
print(flush=True)
"""


def write_checkpoint(folder: str, format_name: str | None = None) -> None:
    """Random weights, and a tokenizer as large as the vocabulary."""
    if format_name:
        config = Path(folder, "config.json")
        entries = json.loads(config.read_bytes()) | {"quantization_config": {"quant_method": format_name}}
        config.write_text(json.dumps(entries))
    blueprint = draw_up(create_host(), {"model": folder, "load_format": "dummy"})
    checkpoint, device = blueprint.checkpoint, blueprint.target.device
    tensors = {name: checkpoint.read(name, device).cpu() for name in checkpoint.tensors}
    save_file(tensors, Path(folder, "model.safetensors"))
    words = {str(index): index for index in range(blueprint.model.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    with model_for(sys.argv[1]) as model:
        write_checkpoint(model, *sys.argv[2:])
        for run in ("first", "second"):
            start = time.perf_counter()
            with subprocess.Popen([sys.executable, "-c", _ANSWER, model], stdout=subprocess.PIPE) as process:
                if not process.stdout.readline():
                    sys.exit("The engine did not answer.")
                print(f"{run} run: {time.perf_counter() - start:.1f} s", flush=True)
