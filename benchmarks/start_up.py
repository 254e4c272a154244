"""Seconds from starting a process to its first answer, on a safetensors checkpoint of a named shape.

python benchmarks/start_up.py llama-3-8b
"""

import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import save_file

from engine.bench.shapes import model_for
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin import Settings

_ANSWER = (
    "import sys, engine; engine.LLM(sys.argv[1], skip_tokenizer_init=True).generate([1, 2], use_tqdm=False)"
)


def write_random_weights(folder: str) -> None:
    blueprint = draw_up(create_host(), Settings({"model": folder, "load_format": "dummy"}))
    checkpoint, device = blueprint.checkpoint, blueprint.target.device
    tensors = {name: checkpoint.read(name, device).cpu() for name in checkpoint.tensors}
    save_file(tensors, Path(folder, "model.safetensors"))


if __name__ == "__main__":
    with model_for(sys.argv[1]) as model:
        write_random_weights(model)
        for run in ("first", "second"):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", _ANSWER, model], check=True)
            print(f"{run} run: {time.perf_counter() - start:.1f} s", flush=True)
