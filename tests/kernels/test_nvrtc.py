"""Compiling CUDA kernels, which needs no card, and launching them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from engine.kernels.gpu import nvrtc
from engine.kernels.gpu.nvrtc import CudaKernel, architectures, can_compile
from tests.kernels.batches import randn

needs_nvrtc = pytest.mark.skipif(not architectures(), reason="needs cuda-bindings and NVRTC")

SOURCE = """
extern "C" __global__ void add(int amount, const int* x, const int* extra, int* out) {
  extern __shared__ int staged[];
  await_inputs();
  const int i = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  staged[OFFSET + threadIdx.x] = x[i] + amount + (extra ? extra[i] : 0);
  __syncthreads();
  out[i] = staged[OFFSET + (threadIdx.x ^ 1)];
}

extern "C" __global__ void product(const u32* a, const u32* b, u32* out) {
  await_inputs();
  const int lane = threadIdx.x, at = lane / 4 * 8 + lane % 4;
  float sums[4] = {};
  mma(sums, a[at], a[at + 64], a[at + 4], a[at + 68], b[at], b[at + 4]);
  out[lane] = to_pair(sums[0], sums[1]), out[lane + 32] = to_pair(sums[2], sums[3]);
}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    file = tmp_path / "kernels.cu"
    file.write_text(SOURCE)
    return file


@pytest.fixture
def compilations(monkeypatch):
    seen, original = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *arguments: seen.append(arguments) or original(*arguments))
    return seen


@pytest.fixture
def forget_architectures():
    yield architectures.cache_clear()
    architectures.cache_clear()


@needs_nvrtc
@pytest.mark.parametrize("architecture", [80, 86, 90, 120])
@pytest.mark.parametrize("bfloat16", [0, 1])
def test_the_prelude_compiles(source, architecture, bfloat16):
    if architecture not in architectures():
        pytest.skip("this NVRTC is older than the card")
    cubin = CudaKernel(source, "add").compile(
        {"OFFSET": 0, "BFLOAT16": bfloat16}, architecture, architecture >= 90
    )
    assert cubin.startswith(b"\x7fELF")


@needs_nvrtc
def test_hopper_has_its_own_instructions(source):
    source.write_text('extern "C" __global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }')
    assert CudaKernel(source, "fence").compile({}, 90)


@needs_nvrtc
def test_a_cubin_is_reused_until_what_made_it_changes(source, compilations, monkeypatch):
    def compiles(offset=0, architecture=90, overlap=False):
        compilations.clear()
        CudaKernel(source, "add").compile({"OFFSET": offset}, architecture, overlap)
        return bool(compilations)

    assert compiles()
    assert not compiles()
    assert all([compiles(offset=1), compiles(architecture=80), compiles(overlap=True)])
    source.write_text(SOURCE.replace("+ amount", "- amount"))
    assert compiles()
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    assert compiles()
    assert [file.suffix for file in (source.parent / "cache" / "nvrtc").iterdir()] == [".cubin"] * 6


@needs_nvrtc
def test_a_cache_that_cannot_be_written_is_no_error(source, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(source / "below a file"))
    assert CudaKernel(source, "add").compile({"OFFSET": 0}, 80)


@needs_nvrtc
def test_an_error_names_its_line(source):
    with pytest.raises(RuntimeError, match=r'kernels.cu\(6\).*"OFFSET" is undefined'):
        CudaKernel(source, "add").compile({}, 80)


@pytest.mark.usefixtures("forget_architectures")
def test_without_the_bindings_nothing_can_be_compiled(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtc", None)
    assert architectures() == ()


@needs_nvrtc
@pytest.mark.usefixtures("forget_architectures")
def test_without_the_library_nothing_can_be_compiled(monkeypatch):
    def fail():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", fail)
    assert architectures() == ()


@needs_nvrtc
@pytest.mark.parametrize(
    ("device", "capability", "hip", "expected"),
    [
        ("cuda", (8, 6), None, True),
        ("cuda", (7, 5), None, False),
        ("cuda", (99, 0), None, False),
        ("cuda", (9, 0), "7.0", False),
        ("cpu", (9, 0), None, False),
    ],
    ids=str,
)
def test_which_devices_take_cuda_kernels(monkeypatch, device, capability, hip, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert can_compile.__wrapped__(torch.device(device)) == expected


def add(kernel, x, amount, extra=None, offset=0):
    """Neighbours also change places."""
    out, grid = torch.empty_like(x), (len(x) // 192, 2, 3)
    kernel.launch({"OFFSET": offset}, grid, 32, amount, x, extra, out, shared_bytes=4 * (offset + 32))
    return out


@pytest.fixture
def x():
    return torch.arange(192 * 50, dtype=torch.int32, device="cuda")


@pytest.mark.gpu
def test_launch(source, x, compilations):
    kernel = CudaKernel(source, "add")
    assert torch.equal(add(kernel, x, -7), (x ^ 1) - 7)
    assert torch.equal(add(kernel, x, 0, x), 2 * (x ^ 1))
    assert len(compilations) == 1
    assert torch.equal(add(kernel, x, 1, offset=24_000), (x ^ 1) + 1)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        kernel.launch({"OFFSET": 0}, (1,), 32, 0, x, None, x, shared_bytes=1 << 20)


@pytest.mark.gpu
def test_launch_from_a_new_thread(source, x):
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(add, CudaKernel(source, "add"), x, 1).result(), (x ^ 1) + 1)


@pytest.mark.gpu
def test_a_chain_of_launches_replays_from_a_graph(source, x):
    kernel, graph, out = CudaKernel(source, "add"), torch.cuda.CUDAGraph(), x
    add(kernel, x, 0)
    with torch.cuda.graph(graph):
        for _ in range(100):
            out = add(kernel, out, 1)
    x *= 3
    graph.replay()
    assert torch.equal(out, x + 100)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_prelude_multiplies(source, dtype):
    a, b = (randn(rows, 16, seed=rows).round().to("cuda", dtype) for rows in (16, 8))
    out, constants = a.new_empty(16, 8), {"OFFSET": 0, "BFLOAT16": dtype == torch.bfloat16}
    CudaKernel(source, "product").launch(constants, (1,), 32, a, b, out)
    assert torch.equal(out, a @ b.T)
