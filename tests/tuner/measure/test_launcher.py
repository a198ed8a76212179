"""Our launches through Triton's real driver and C launcher, down to the arguments of a fake cuLaunchKernelEx.

Triton's driver cannot be unset, so `test_in_a_process_of_their_own` runs this file again with a variable set.
"""

import contextlib
import os
import struct
import subprocess
import sys

import pytest
import torch

import fusetune_kernels as fk
from fusetune.aot.targets import TARGETS
from fusetune_kernels.backends.triton.descriptors import Blocks, DescriptorLaunch
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.registry import BUILT_IN, find_kernel
from fusetune_kernels.runtime.dispatch import force
from support.libcuda import COMPILER, FakeCuda

triton = pytest.importorskip("triton")
tl = triton.language
H100 = TARGETS["sm_90"].device
INSIDE = "FUSETUNE_TEST_LIBCUDA" in os.environ


def inside(test):
    test.__test__ = INSIDE
    return test


@pytest.mark.skipif(COMPILER is None, reason="Triton's launcher needs a C compiler")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real libcuda is here")
def test_in_a_process_of_their_own():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not their_own"]
    environment = {**os.environ, "FUSETUNE_TEST_LIBCUDA": "1", "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return FakeCuda(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def cuda(library):
    library.device, library.streams = 0, {0: 0, 1: 0}
    library.fail_with(0)
    library.keep_arguments()
    return library


@triton.jit
def scale(x, unused, out, factor, stride, step, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at * step, tl.load(x + at * stride, at < count) * factor, at < count)


def launcher(programs=70_000, device="cpu"):
    fixed = {"stride": 2**31 + 16, "step": 1, "count": 1000, "BLOCK": 256}
    return TritonLaunch(scale, programs, torch.device(device), fixed, num_warps=2)


@inside
def test_the_kept_kernel_gets_the_same_grid_and_each_calls_own_arguments(cuda):
    launch = launcher()
    cuda.keep_arguments(8, 8, 4, 8, 4)  # None, 1 and the constant are compiled in
    for factor in (0.5, 1.0, 3.0):
        x, out = torch.zeros(8), torch.zeros(8)
        launch(x, None, out, floats=(factor,))
        bits = int.from_bytes(struct.pack("f", factor), sys.byteorder)
        assert cuda.arguments == [x.data_ptr(), out.data_ptr(), bits, 2**31 + 16, 1000]
        assert (list(cuda.last.grid), list(cuda.last.block)) == ([70_000, 1, 1], [64, 1, 1])


@inside
def test_a_misaligned_pointer_never_reaches_the_aligned_binary(cuda):
    launch, x, used = launcher(), torch.zeros(8), []
    for offset in (1, 0, 0, 1, 4):
        launch(x[offset:], None, x, floats=(1.0,))
        used.append(cuda.read("last_function"))
    assert used[0] == used[3] != used[1] == used[2] == used[4]


@inside
def test_each_call_takes_the_current_stream(cuda):
    launch, x = launcher(), torch.zeros(8)
    for stream in (0x7F0000001000, 0x7F0000002000, 0):
        cuda.streams[0] = stream
        launch(x, None, x, floats=(1.0,))
        assert cuda.last.stream == stream


@inside
def test_it_launches_on_the_tensors_device_and_goes_back(cuda, monkeypatch):
    @contextlib.contextmanager
    def switched(index):
        before, cuda.device = cuda.device, index
        yield
        cuda.device = before

    monkeypatch.setattr("fusetune_kernels.backends.triton.launch.current_gpu", lambda: cuda.device)
    monkeypatch.setattr(torch.cuda, "device", switched)
    cuda.streams, x, functions = {0: 100, 1: 101}, torch.zeros(8), set()
    for index in (1, 0):
        launch = launcher(device=f"cuda:{index}")
        for _ in range(2):
            launch(x, None, x, floats=(1.0,))
            assert (cuda.last.stream, cuda.device) == (100 + index, 0)
            functions.add(cuda.read("last_function"))
    assert len(functions) == 2  # a binary is loaded once for each device


@inside
def test_an_empty_grid_launches_nothing_and_a_huge_one_is_refused(cuda):
    before, x = cuda.read("launches"), torch.zeros(8)
    launcher(0)(x, None, x, floats=(1.0,))
    assert cuda.read("launches") == before
    with pytest.raises(ValueError, match="do not fit a grid"):
        launcher(2**31)


@inside
def test_a_device_fault_is_raised_from_the_kept_kernel_too(cuda):
    launch, x = launcher(), torch.zeros(8)
    launch(x, None, x, floats=(1.0,))
    cuda.fail_with(700)
    with pytest.raises(RuntimeError, match=r"Triton Error \[CUDA\]: an illegal memory access"):
        launch(x, None, x, floats=(1.0,))


@triton.jit
def scale_block(x, out, x_blocks, factor, stride):
    rows, columns = tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    block = tl.load(x + rows * stride + columns) if x_blocks is None else x_blocks.load([0, 0])
    tl.store(out + rows * 16 + columns, block * factor)


def block_launcher(stride):
    blocks = Blocks("x", torch.float32, (9, 18), (stride, 1), (8, 16))
    return DescriptorLaunch(scale_block, 1, torch.device("cpu"), {"stride": stride}, [blocks])


@inside
def test_each_call_gets_a_descriptor_of_its_own_tensor(cuda):
    launch, tensors, out = block_launcher(20), torch.zeros(3, 9, 20), torch.zeros(8, 16)
    cuda.keep_arguments(8, 8, 8, 4, 4, 8, 8, 4, 4)  # a descriptor is followed by its shape and strides
    for x in tensors:
        launch(x, out, floats=(2.0,))
        assert cuda.arguments == [x.data_ptr(), out.data_ptr(), x.data_ptr(), 9, 18, 20, 1, 0x40000000, 20]
        assert cuda.last_map == [(18, 0, 16), (9, 80, 8)]


@inside
def test_what_cannot_be_described_goes_through_pointers(cuda):
    launch, x, used = block_launcher(20), torch.zeros(200), []
    for offset in (1, 0, 0, 1, 4):
        launch(x[offset:], x, floats=(2.0,))
        used.append(cuda.read("last_function"))
    assert used[0] == used[3] != used[1] == used[2] == used[4]
    cuda.keep_arguments(8, 8, 4, 4)
    for each, given, stride in ((launch, x[1:], 20), (block_launcher(19), x, 19)):
        each(given, x, floats=(2.0,))
        assert cuda.arguments == [given.data_ptr(), x.data_ptr(), 0x40000000, stride]


@inside
def test_the_public_rope_reaches_the_driver_in_both_passes(cuda):
    t, freqs = torch.randn(64, 2, 8, 128, dtype=torch.bfloat16, requires_grad=True), torch.randn(64, 1, 1, 128)
    cuda.keep_arguments(8, 8, 8)
    with force(lambda kernel, problem: kernel.default(problem, H100)):
        for _ in range(2):
            out = fk.fused_apply_rotary_pos_emb(t, freqs)
            assert cuda.arguments == [t.data_ptr(), out.data_ptr(), freqs.data_ptr()]
            (grad,) = torch.autograd.grad(out, t, incoming := torch.ones_like(out))
            assert cuda.arguments == [incoming.data_ptr(), grad.data_ptr(), freqs.data_ptr()]


@inside
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_kernel_launches_the_same_from_its_kept_binaries(cuda, name):
    kernel = find_kernel(name)
    problem = kernel.problem({a.name: 64 for a in kernel.axes if a.role == "size" and a.default > 64})
    args = kernel.make_inputs(problem, torch.device("cpu"))
    config = next(c for c in kernel.defaults(problem, H100) if c.implementation == "triton")
    launch, calls = kernel.prepare(problem, config, *args), []
    for _ in range(2):
        before = cuda.read("launches")
        launch(*args)
        shape = [*cuda.last.grid, *cuda.last.block, cuda.last.shared]
        calls.append((cuda.read("launches") - before, cuda.read("last_function"), shape))
    assert calls[0] == calls[1]
    assert calls[0][0] > 0
