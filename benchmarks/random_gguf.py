"""Writes a GGUF file with random weights in the shape of a Llama or a Mixtral, which llama.cpp also runs.

python benchmarks/random_gguf.py llama-3-8b model.gguf [FILE_TYPE]
"""

import re
import sys
from pathlib import Path

import gguf
import torch

from engine.bench.shapes import model_for
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine_gguf.declarations import BLOCKS_PREFIX


def write_random_gguf(shape: str, path: Path, file_type: str = "Q4_K_M", **overrides: object) -> None:
    overrides |= {"dtype": "float32", "quantization_config": {"quant_method": "gguf", "file_type": file_type}}
    with model_for(shape) as folder:
        options = {"model": folder, "load_format": "dummy", "hf_overrides": overrides, "max_model_len": 16}
        blueprint = draw_up(create_host(), options)
    checkpoint, config = blueprint.checkpoint, blueprint.checkpoint.config
    if config.model_type not in ("llama", "mixtral"):
        sys.exit(f"{shape} is neither a Llama nor a Mixtral. Convert the model with llama.cpp instead.")

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)

    names, stacks = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), {}
    for name, info in checkpoint.tensors.items():
        merged = re.sub(r"model\.(layers\.\d+)\.\w+\.experts\.\d+", r"\1.feed_forward.experts", name)
        stacks.setdefault(names.get_name(merged.rpartition(".")[0]) + ".weight", []).append(info)
    for name, (first, *others) in stacks.items():
        type_name = first.name.partition(BLOCKS_PREFIX)[2] or "F32"
        count, dtype = 1 + len(others), torch.empty(0, dtype=first.dtype).numpy().dtype
        shape = (count, *first.shape) if others else first.shape
        writer.add_tensor_info(name, shape, dtype, count * first.nbytes, gguf.GGMLQuantizationType[type_name])

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for infos in stacks.values():
        parts = [checkpoint.read(info.name, blueprint.target.device) for info in infos]
        writer.write_tensor_data(torch.cat(parts).cpu().numpy())
    writer.close()


if __name__ == "__main__":
    write_random_gguf(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
