from contextlib import contextmanager

from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine_offload.options import GIB
from tests.support.guard import guarded
from tests.support.tiny import OPTIONS, open_engine

ALL = 1000
SMALL = {"skip_tokenizer_init": True, "max_num_seqs": 4, "max_num_batched_tokens": 32}


def plan_of(path, **options):
    return draw_up(create_host(), {"model": path, **OPTIONS, **SMALL, **options}).plan


def gib_for(path, share, **options):
    """That offloads this share of what can move."""
    return share * plan_of(path, cpu_offload_gb=ALL, **options).offloaded_bytes / GIB


@contextmanager
def open_guarded(path, device="cpu", plugins=(), **options):
    options = {**SMALL, "cpu_offload_gb": ALL, **options}
    with (
        guarded(device) as guard,
        open_engine(path, device=device, plugins=[*guard, *plugins], **options) as llm,
    ):
        yield llm
