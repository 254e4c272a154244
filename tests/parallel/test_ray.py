"""The Ray backend, on a real cluster of two nodes on the loopback."""

import secrets
import tempfile

import psutil
import pytest
import torch

from engine import OptionError, RequestOutputKind
from engine.parallel import launch
from tests.lora.helpers import assert_mixed_batch_matches, open_with_lora, tuned
from tests.support.processes import hosts_listened_on, layout, ranks_of
from tests.support.reference import assert_matches
from tests.support.server import is_gone, wait_until
from tests.support.tiny import generate, open_engine, random_prompts, scored

ON_RAY = {"distributed_executor_backend": "ray"}


@pytest.fixture(scope="module")
def cluster():
    # Short, because it holds Unix sockets.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        settings = {"TMPDIR": folder, "USAGE_STATS_ENABLED": "0", "AUTH_TOKEN": secrets.token_hex()}
        # Despite its name, this is what keeps a cluster on the loopback.
        for name, value in (settings | {"ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}).items():
            patch.setenv(f"RAY_{name}", value)
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was configured"
        # Even with usage reporting off, that server asks clouds' metadata addresses where it is.
        patch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
        patch.setattr("torch.get_num_threads", lambda: 1)
        cluster = Cluster()
        try:
            for number, head in enumerate([{"include_dashboard": False, "no_monitor": True}, {}]):
                # Each node takes the first card for its own, so NCCL must take them for two machines.
                patch.setenv("NCCL_HOSTID", f"node{number}")
                cluster.add_node(num_cpus=2, num_gpus=int(torch.cuda.is_available()), **head)
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def raylet_of(process):
    return next(each.pid for each in process.parents() if each.name() == "raylet")


@pytest.mark.gpu
def test_each_stage_gets_a_gpu_from_ray(cluster, tiny):
    with open_engine(tiny.path, device="cuda", pipeline_parallel_size=2, **ON_RAY) as llm:
        assert len(set(map(raylet_of, ranks_of(llm)))) == 2 and "cuda_graphs" in llm.plan.features
        assert_matches(tiny.model, generate(llm, random_prompts(3, 70), scored()))


def assert_outlives(strike, llm, model, request=None):
    params = scored(20, output_kind=RequestOutputKind.CUMULATIVE)
    next(stream := llm.stream(random_prompts(9), params, lora_request=request))
    strike()
    *_, last = stream
    assert (len(last.outputs[0].token_ids), llm.get_health().restarts) == (20, 1)
    assert_matches(model, [last])


def test_stages_run_on_two_nodes_and_outlive_a_rank(cluster, tiny, tmp_path):
    adapter = tuned(tmp_path, tiny.model)
    with open_with_lora(tiny.path, **layout(tp=2, pp=2), **ON_RAY, cpu_offload_gb=1) as llm:
        first, second, third, fourth = map(raylet_of, ranks := ranks_of(llm))
        assert first == second != third == fourth
        assert hosts_listened_on(ranks) == {"127.0.0.1"}
        assert_mixed_batch_matches(llm, tiny.model, adapter)
        assert_outlives(ranks[3].kill, llm, adapter.model, adapter.request)
        assert "rank 3" in llm.get_health().first_fault.cause
        ranks += ranks_of(llm)
        nurseries = {psutil.Process(each.ppid()) for each in ranks[4:]}
    wait_until(lambda: all(map(is_gone, [*ranks, *nurseries])), 20)


@pytest.mark.slow
def test_a_stage_whose_node_is_lost_is_placed_again(cluster, tiny):
    def replace_node():
        (node,) = cluster.worker_nodes
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=2)

    with open_engine(tiny.path, **layout(tp=2, pp=2), **ON_RAY) as llm:
        assert_outlives(replace_node, llm, tiny.model)


def test_a_tensor_group_never_spans_nodes(cluster, tiny):
    with pytest.raises(
        OptionError, match=r"1 times 3 CPUs on one node, .* have \[2, 2\], which is room for 0"
    ):
        open_engine(tiny.path, **layout(tp=3), **ON_RAY)


def test_without_ray_the_error_says_what_to_install(tiny, monkeypatch):
    monkeypatch.setattr(launch, "is_importable", lambda name: False)
    with pytest.raises(OptionError, match=r"pip install 'engine\[ray\]'"):
        open_engine(tiny.path, **ON_RAY)
