"""What each rank gets of a model, and which layouts are refused. No worker starts here."""

import itertools
import json
import random
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from engine import InsufficientMemoryError, OptionError, UnsupportedError
from engine.bench.shapes import model_for
from engine.cli.main import main
from engine.loading import seats
from engine.loading.core_plugin import create_host
from engine.loading.cuts import Grain
from engine.loading.planner import draw_up, draw_up_ranks, plan_of
from engine.loading.stages import divide_layers
from engine.parallel import launch
from engine.parallel.worker import LocalWorker
from engine.plugin import Dimension, Peers
from engine.runtime.messages import Step
from engine.runtime.team import Team
from engine.testing.probes import Meddler
from tests.formats.samples import awq_sample, model_of
from tests.matrix.samples import PACKERS
from tests.support.processes import layout
from tests.support.tiny import OPTIONS, open_engine

GIB = 2**30


def quantized(method, **entries):
    return {"hf_overrides": {"quantization_config": {"quant_method": method, **entries}}}


AWQ, AQLM = quantized("awq", bits=4, group_size=128), quantized("aqlm")


def ranks_for(model, *plugins, tp=1, pp=1, dp=1, **options):
    return draw_up_ranks(
        create_host(plugins), {"model": model, **OPTIONS, **layout("cpu", tp, pp, dp), **options}
    )


def imagine(shape, tp=1, pp=1, dp=1, **options):
    with model_for(shape) as model:
        values = {"model": model, "load_format": "dummy", "gpu_memory": "80GiB", **layout("cpu", tp, pp, dp)}
        return draw_up_ranks(create_host(), values | {"device": "auto"} | options, may_imagine=True)


@pytest.fixture
def no_worker_started(monkeypatch):
    monkeypatch.setattr(launch.ThisMachine, "start", lambda *_: pytest.fail("a worker was started"))


@pytest.mark.parametrize("seed", range(200))
def test_every_count_up_to_the_most_gives_legal_pieces(seed):
    rng = random.Random(seed)
    group, width = rng.choice([1, 1, 2, 3, 4, 7, 8]), rng.choice([1, 24, 64, 128])
    heads = Dimension("heads", group * rng.randint(1, rng.choice([9, 700])), group)
    users = [
        (heads.each(width), rng.choice([1, 32, 128, 256])),
        (heads.each_group(width), rng.choice([1, 1, 256])),
    ]
    grain = Grain(heads)
    for extent, granularity in users:
        grain.respect(extent, 0, granularity, "")
    for count in {*range(1, min(grain.most_pieces, 9)), grain.most_pieces}:
        pieces = grain.cut(count)
        assert len(pieces) == count and all(pieces)
        assert list(itertools.chain(*pieces)) == list(range(heads.size))
        for piece, (extent, granularity) in itertools.product(pieces, users):
            assert extent.covering(piece).start % granularity == 0
            # Attention gives every KV head as many query heads.
            groups = heads.each_group().covering(piece)
            assert len(groups) == 1 or len(piece) == len(groups) * group


@pytest.mark.parametrize("seed", range(30))
def test_no_other_division_of_the_layers_is_more_even(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 9) for _ in range(rng.randint(3, 9))]
    capacities = [rng.choice([8, 8, 24]) for _ in range(rng.randint(1, 3))]

    def cost(edges):
        stages = zip(itertools.pairwise(edges), capacities, strict=True)
        return sum(sum(sizes[start:stop]) ** 2 / capacity for (start, stop), capacity in stages)

    counts = divide_layers(sizes, capacities)
    others = itertools.combinations(range(1, len(sizes)), len(capacities) - 1)
    assert min(counts) > 0 and sum(counts) == len(sizes)
    assert cost([0, *itertools.accumulate(counts)]) == min(cost([0, *each, len(sizes)]) for each in others)


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral"])
@pytest.mark.parametrize("format_name", sorted(PACKERS.keys() - {"gguf"}))
def test_all_ranks_shards_put_together_are_the_whole_weight(format_name, family, tmp_path):
    sample = PACKERS[format_name](tmp_path, model_of(family))
    assert_shards_make_up_the_whole(sample, tp=3 if family == "phi3" else 2)


def test_so_are_those_of_a_gguf_file(tmp_path):
    assert_shards_make_up_the_whole(PACKERS["gguf"](tmp_path, model_of(rope_parameters=None)), tp=4)


def assert_shards_make_up_the_whole(sample, tp):
    reference = draw_up(create_host(), {"model": sample.reference, **OPTIONS})
    specs = reference.skeleton.specs
    wholes = {
        module: spec.load(module.whole, reference.target).dequantize() for module, spec in specs.items()
    }
    rebuilt = {module: torch.full_like(matrix, torch.nan) for module, matrix in wholes.items()}
    for rank in ranks_for(sample.model, tp=tp, pp=2, **sample.options):
        for site in rank.outline.sites:
            for segment, nbytes in zip(site.segments, site.segment_bytes, strict=True):
                shard = segment.shard
                weight = rank.skeleton.specs[segment.module].load(shard, rank.target)
                rebuilt[segment.module][torch.tensor(shard.rows)[:, None], shard.columns] = (
                    weight.dequantize()
                )
                assert sum(tensor.nbytes for tensor in weight.tensors.values()) == nbytes
                assert site.kind == "router" or shard != segment.module.whole
    for module, matrix in wholes.items():
        torch.testing.assert_close(rebuilt[module], matrix, rtol=0, atol=1e-5, msg=module.name)


class CountedPeers(Peers):
    def __init__(self):
        self.calls = Counter()

    def sum(self, x):
        self.calls["sum"] += 1
        return x

    def concatenate(self, x, widths):
        self.calls["concatenate"] += 1
        return torch.cat([x[:, :1].expand(-1, width) for width in widths], 1)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_rank_reads_only_its_shard_and_sums_twice_in_a_layer(family, tmp_path):
    sample = awq_sample(tmp_path, model_of(family, intermediate_size=256, num_hidden_layers=3))
    options = {"enforce_eager": True, "enable_lora": True}
    stored = sum(info.nbytes for info in ranks_for(sample.model)[0].checkpoint.tensors.values())
    team = Team()
    team.peers = CountedPeers()
    worker = LocalWorker(ranks_for(sample.model, meddler := Meddler(), tp=2, **options)[1], team)
    worker.wait_ready()
    assert 0.48 < meddler.bytes_read / stored < 0.52

    team.peers.calls.clear()
    one, zero = torch.ones(1, dtype=torch.int32).numpy(), torch.zeros(1, dtype=torch.int32).numpy()
    worker.runner.forward(Step(one, zero, one, one, zero, zero[None]), rehearsed=(1,))
    assert team.peers.calls == {"sum": 1 + 2 * 3}
    worker.close()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("smollm2-135m", {"tp": 2}),
        ("llama-3-8b", {"tp": 3, "quantization": "gguf"}),
        ("llama-3-70b", {"tp": 2, "pp": 3, **AWQ}),
        ("gemma-3-27b", {"pp": 4}),
    ],
)
def test_ranks_get_even_shares_of_the_weights_and_divide_the_cache(shape, options, no_weights_read):
    ranks = [rank.plan for rank in imagine(shape, **options)]
    even = sum(rank.weight_bytes for rank in ranks) / len(ranks)
    assert all(abs(rank.weight_bytes / even - 1) < 0.05 for rank in ranks)
    alone = imagine(shape, **options | {"tp": 1, "pp": 1})[0].plan
    # Windows share pages with other layers, which a stage may not fill.
    assert sum(rank.block_bytes for rank in ranks) == alone.block_bytes or len(alone.cache_groups) > 1
    assert len({(rank.num_blocks, rank.max_model_len, rank.cache_groups) for rank in ranks}) == 1


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (
            {"tp": 4},
            r"layers.0.mlp is 96 wide, and awq keeps down_proj in runs of 32\. Sizes from 1 to 3 work\.",
        ),
        ({"tp": 4}, r"For 4 ranks, use `-tp 2 -pp 2`\."),
        ({"pp": 3}, r"has 2 layers\. Sizes from 1 to 2 work\. For 3 ranks, use `-tp 3`\."),
        ({"tp": 5, "pp": 3}, r"1 to 3 work\. .* 1 to 2 work\. For 15 ranks, use `-tp 3 -dp 5`\."),
    ],
)
def test_an_impossible_layout_names_the_sizes_that_work(sizes, message, tmp_path, no_worker_started):
    sample = awq_sample(tmp_path, model_of(intermediate_size=96))
    with pytest.raises(UnsupportedError, match=message):
        open_engine(sample.model, **layout(**sizes))


def test_stages_can_be_chosen_but_must_add_up(deep):
    assert [rank.plan.num_layers for rank in ranks_for(deep.path, pp=2, pipeline_layers="4, 1")] == [4, 1]
    with pytest.raises(OptionError, match="adds up to 4, but the model has 5 layers"):
        ranks_for(deep.path, pp=2, pipeline_layers=[2, 2])


@pytest.fixture
def cards(monkeypatch):
    """In GiB, or with a minus for one from before compute capability 8.0."""
    sizes = []

    def properties(device):
        size = sizes[torch.device(device).index]
        return SimpleNamespace(major=8 if size > 0 else 7, minor=5, total_memory=abs(size) * GIB)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(sizes))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    return sizes


def test_ranks_take_the_cards_in_order_or_as_listed(cards):
    def places(device, **sizes):
        ranks = imagine("llama-3.2-1b", gpu_memory=None, device=device, **sizes)
        return [(rank.plan.device[-1], rank.seat.memory_bytes / GIB) for rank in ranks]

    cards += [24, 16, 12]
    assert places("auto", tp=2) == [("0", 24), ("1", 16)]
    assert places("cuda:1", dp=2) == [("1", 16), ("2", 12)]
    assert places(["cuda:0", "cuda:2", "cuda:0"], pp=3) == [("0", 12), ("2", 12), ("0", 12)]
    with pytest.raises(OptionError, match=r"-tp 2 -pp 2 needs 4 GPUs .* sees 3 GPUs.*device='cuda:0,1,2,0'"):
        places("auto", tp=2, pp=2)


def test_unlike_cards_get_layers_by_their_memory_and_the_older_ones_kernels(cards):
    cards += [24, -8]
    large, small = (rank.plan for rank in imagine("llama-3-8b", pp=2, gpu_memory=None, max_model_len=999))
    assert large.num_layers > 3 * small.num_layers
    assert (large.dtype, large.kernels) == (small.dtype, small.kernels) == ("float16", "torch")


@pytest.mark.parametrize(("shape", "sizes"), [("llama-3-8b", [16, 8]), ("gemma-2-9b", [24, 8])])
def test_stages_leave_room_for_what_else_a_card_holds(shape, sizes, cards):
    cards += sizes
    assert plan_of(imagine(shape, pp=2, gpu_memory=None, max_model_len=4096)).kv_tokens > 4096


def test_a_small_stage_pays_little_for_another_stages_windows():
    large, small = (rank.plan for rank in imagine("gemma-2-9b", pp=2, pipeline_layers="37,5"))
    assert small.block_bytes < large.block_bytes / 6


def test_a_worker_on_a_large_card_plans_as_the_front_did(cards):
    cards += [48, 80]
    with model_for("llama-3-8b") as model:
        values = {"model": model, "load_format": "dummy", "pipeline_parallel_size": 2}
        ranks = draw_up_ranks(create_host(), values)
        orders = launch.Launch(ranks, []).orders[ranks[1].plan.rank]
        (own,) = draw_up_ranks(create_host(), orders.values, seat=orders.seat)
    assert replace(own.plan, num_blocks=0) == replace(ranks[1].plan, num_blocks=0)


def test_ranks_share_the_host_by_their_needs(cards, monkeypatch):
    cards += [80, 16]
    options = {"pp": 2, "pipeline_layers": "40,40", "gpu_memory": None, "cpu_offload_gb": "auto"}
    monkeypatch.setattr(seats, "available_host_bytes", lambda: 80 * GIB)
    first, second = imagine("llama-3-70b", **options)
    assert first.plan.offloaded_bytes == 0 and 50 * GIB < second.plan.offloaded_bytes < second.seat.host_bytes
    assert first.seat.host_bytes + second.seat.host_bytes <= 80 * GIB
    with pytest.raises(InsufficientMemoryError, match=r"2 ranks .* on one host, .* 80.00 GiB is available"):
        imagine("llama-3-70b", **options | {"cpu_offload_gb": 60})


def test_each_stage_that_lacks_memory_gives_its_advice():
    with pytest.raises(InsufficientMemoryError, match="take the largest offload") as refusal:
        imagine("llama-3-8b", pp=2, gpu_memory="8GiB")
    advised = re.findall(r"cpu_offload_gb=([\d.]+)", str(refusal.value))
    assert len(advised) == 2
    imagine("llama-3-8b", pp=2, gpu_memory="8GiB", cpu_offload_gb=max(map(float, advised)))


def test_offload_is_per_rank_and_a_refusal_names_the_rank_and_a_value_that_fits(no_weights_read):
    f3 = {"gpu_memory": "16GiB", "max_model_len": 8192, "tp": 2, **AQLM}
    plan = plan_of(imagine("llama-3-70b", cpu_offload_gb=4, **f3))
    assert all(3.9 * GIB < rank.offloaded_bytes <= 4 * GIB for rank in plan.ranks)
    assert plan.offloaded_bytes == sum(rank.offloaded_bytes for rank in plan.ranks)
    with pytest.raises(InsufficientMemoryError, match=r"^On rank \d \(cuda:\d, layers 0-79\): ") as refusal:
        imagine("llama-3-70b", **f3 | {"gpu_memory": "10GiB"})
    advised = float(str(refusal.value).partition("cpu_offload_gb=")[2].split()[0])
    imagine("llama-3-70b", **f3 | {"gpu_memory": "10GiB", "cpu_offload_gb": advised})


def test_the_plan_says_how_many_copies_there_are(capsys):
    with model_for("mixtral-8x7b") as model:
        command = ["plan", model, "--load-format", "dummy", "-q", "awq", "--gpu-memory", "24GiB", "-tp", "2"]
        assert main([*command, "-pp", "2"]) == 0
        text = capsys.readouterr().out
        assert "one copy over 4 GPUs; for two copies use `-tp 2 -dp 2`" in text
        assert "rank 3     layers 16-31, part 2 of 2: " in text
        assert main([*command, "-dp", "2"]) == 0
        assert "two copies over 4 GPUs" in capsys.readouterr().out
        assert main([*command, "-dp", "2", "--json"]) == 0
    ranks = json.loads(capsys.readouterr().out)["ranks"]
    assert [(rank["device"], rank["rank"]["replica"]) for rank in ranks] == [
        (f"cuda:{n}", n // 2) for n in range(4)
    ]
    assert all(12 * GIB < rank["device_bytes"] < 24 * GIB for rank in ranks)
