"""The core's options. Their names, defaults and meanings are vLLM's wherever it has them."""

import re
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from engine.plugin.options import AnyCase, Bytes, JsonObject, Options, Text, Tokens
from engine.plugin.parallelism import Parallelism

LogprobsMode: TypeAlias = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
_MOST_RANKS = 1024

# Accepted so that vLLM's scripts run. None of them can change a result; the last ones, only at one value.
IGNORED_SWITCHES = (
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "enable_chunked_prefill",
    "fully_sharded_loras",
    "language_model_only",
)
IGNORED_ONLY_AT = {"lora_dtype": "auto", "task": "generate", "tokenizer_mode": "auto"}
IGNORED_OPTIONS = (
    *IGNORED_SWITCHES,
    "attention_backend",
    "limit_mm_per_prompt",
    "swap_space",
    *IGNORED_ONLY_AT,
)
# Options travel to workers and into errors, which a secret must not.
REFUSED_OPTIONS = {"hf_token": "Set the variable HF_TOKEN, or run `hf auth login`"}


def _dtype_name(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


class CoreOptions(Options):
    model: Text
    """A folder, or a name on the Hugging Face hub."""
    tokenizer: Text | None = None
    """Take the tokenizer from this folder or hub name instead."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer: prompts and results are token ids."""
    trust_remote_code: bool = False
    """Let the checkpoint's own tokenizer code run."""
    revision: Text | None = None
    """A branch, tag or commit on the hub."""
    tokenizer_revision: Text | None = None
    """One for the tokenizer alone."""
    download_dir: Text | None = None
    """Where downloads are kept, instead of the hub's cache."""
    load_format: Annotated[Text, AnyCase] = "auto"
    """How to read weights: auto, safetensors, pt for .bin files, or dummy for random ones."""
    quantization: Annotated[Text, AnyCase] | None = Field(None, json_schema_extra={"flag": "-q"})
    """A format that `engine matrix` lists. A stored one is detected, and naming it checks that; some, such
    as fp8 and bitsandbytes, quantize dense weights as they load."""
    hf_overrides: JsonObject | None = None
    """Entries that replace those of config.json."""
    chat_template: Text | None = None
    """A Jinja chat template, or a file holding one."""
    reasoning_parser: Annotated[Text, AnyCase] = "auto"
    """The markers of the model's thinking: qwen3, gemma4, none and others. "auto" goes by the template."""
    generation_config: Text = "auto"
    """Where default sampling parameters come from: "auto" (the model), "vllm" (nowhere) or a folder."""
    override_generation_config: JsonObject | None = None
    """Entries that replace those of generation_config.json, such as {"temperature": 0.6}."""

    device: str = "auto"
    """cpu, cuda, cuda:N (the first rank's), cuda:N,M (each rank's), or auto for GPUs if there are any."""
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_dtype_name)] = "auto"
    """Precision of weights and KV cache. float32 never rounds activations."""
    kernels: Annotated[Literal["auto", "triton", "numba", "torch"], AnyCase] = "auto"
    """The kernel set. "torch" is the slow reference."""
    seed: int | None = 0
    """Seeds requests that have no seed of their own. None seeds from the system."""

    max_model_len: Tokens | None = None
    """The longest sequence, prompt included. Unset, as long as the model and memory allow."""
    gpu_memory: Bytes | None = None
    """Act as if each device had only this much, such as 16GiB. `engine plan` then needs no GPU."""
    gpu_memory_utilization: float = Field(0.92, gt=0, le=1)
    """The share of the GPU's memory that this engine may take."""
    kv_cache_memory_bytes: Bytes | None = None
    """The KV cache's size, any states included, instead of what memory is left."""
    num_gpu_blocks_override: PositiveInt | None = None
    """The KV cache's size in blocks, on any device."""
    block_size: int = Field(16, gt=0, le=1024)
    """Tokens in a block of the KV cache."""
    kv_cache_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32", "fp8", "fp8_e4m3", "fp8_e5m2"],
        BeforeValidator(_dtype_name),
    ] = "auto"
    """The KV cache has the model's dtype, or 8 bits. fp8 is fp8_e4m3."""
    num_state_slots: PositiveInt | None = None
    """For models with linear attention: states for running sequences and snapshots. Unset, by memory."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of prompts that start alike."""

    max_num_seqs: PositiveInt | None = None
    """The most sequences in a step. The default depends on the device."""
    max_num_batched_tokens: Tokens | None = None
    """The most tokens in a step. The default depends on the device."""
    long_prefill_token_threshold: NonNegativeInt = 0
    """The most tokens of one prompt in a step, or 0 for no limit."""
    async_scheduling: bool | None = None
    """Launch each step before reading the last one's tokens. On by default on a GPU."""
    enforce_eager: bool = False
    """Do without CUDA graphs, and without their counterpart on a CPU."""
    max_logprobs: int = Field(20, ge=-1)
    """The most logprobs that a request may ask for per token, or -1 for no limit."""
    logprobs_mode: Annotated[LogprobsMode, AnyCase] = "raw_logprobs"
    """Report values before ("raw") or after ("processed") penalties, temperature and filters."""

    distributed_executor_backend: Annotated[Literal["uni", "mp", "ray"], AnyCase] | None = None
    """Workers run in this process ("uni", LLM's default for one rank), in their own ("mp") or on "ray"."""
    worker_timeout: float | None = Field(None, ge=0.1, le=10**6)
    """Seconds after which a worker's process counts as hung in a step. Unset, 120 on a GPU, 900 on a CPU."""
    max_worker_restarts: NonNegativeInt = 10
    """Give a replica up after this many. One that lasts ten minutes clears its count."""
    tensor_parallel_size: PositiveInt = Field(1, json_schema_extra={"flag": "-tp"})
    """Cut every layer among this many devices."""
    pipeline_parallel_size: PositiveInt = Field(1, json_schema_extra={"flag": "-pp"})
    """Divide the layers among this many stages."""
    pipeline_layers: tuple[PositiveInt, ...] | None = None
    """How many layers each stage has, such as 14,18. Unset, they are shared out by the devices' memory."""
    data_parallel_size: PositiveInt = Field(1, json_schema_extra={"flag": "-dp"})
    """Run this many copies of the model, and share the requests among them."""

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size)

    @property
    def ranks_per_host(self) -> int:
        """On Ray, those that are sure to share one."""
        on_ray = self.distributed_executor_backend == "ray"
        return self.tensor_parallel_size if on_ray else self.parallelism.num_ranks

    @field_validator("device", mode="before")
    @classmethod
    def _name_device(cls, device: object) -> str:
        listed = ",".join(map(str, device)) if isinstance(device, list | tuple) else str(device)
        name = re.sub(r"\s*,\s*(cuda:)?", ",", listed.lower())
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4}(,[0-9]{1,4})*)?", name):
            raise ValueError(
                "should be 'auto', 'cpu', 'cuda', 'cuda:N' or, with one for each rank, 'cuda:N,M'"
            )
        return name

    @field_validator("pipeline_layers", mode="before")
    @classmethod
    def _split_counts(cls, counts: object) -> object:
        return counts if isinstance(counts, list | tuple) else str(counts).strip("[]").split(",")

    @field_validator("gpu_memory")
    @classmethod
    def _want_a_unit(cls, nbytes: int | None) -> int | None:
        if nbytes and nbytes < 2**10:
            raise ValueError(f"counts bytes, so give a unit, as in {nbytes}GiB")
        return nbytes

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _allow_auto(cls, length: object) -> object:
        return None if str(length) in ("auto", "-1") else length

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        layout, num_listed = self.parallelism, self.device.count(",") + 1
        ranks = f"{layout.as_flags() or '-tp 1'} makes {layout.num_ranks}"
        if layout.num_ranks > _MOST_RANKS:
            raise ValueError(f"There can be {_MOST_RANKS} ranks, but {ranks}. Lower those sizes")
        if num_listed not in (1, layout.num_ranks):
            raise ValueError(f"device lists {num_listed} ranks' GPUs, but {ranks}. List one for each")
        if layout.num_ranks > 1 and self.distributed_executor_backend == "uni":
            raise ValueError(f"distributed_executor_backend='uni' runs one rank, but {ranks}. Leave it unset")
        if self.distributed_executor_backend == "ray" and ":" in self.device:
            raise ValueError("Ray chooses the GPUs. Set device='cuda'")
        if self.pipeline_layers is not None and len(self.pipeline_layers) != layout.pipeline:
            raise ValueError(
                f"pipeline_layers has {len(self.pipeline_layers)} stages, but pipeline_parallel_size is "
                f"{layout.pipeline}. Give a count for each"
            )
        return self
