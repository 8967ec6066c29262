"""Host products beside others who use the same GPU. Each runs in a process of its own, in which
crossgemm starts from nothing."""

import os
import subprocess
import sys
import threading

import pytest
from support import assert_equal, integers

import crossgemm


@pytest.fixture(autouse=True)
def needs_gpu():
    if all(device["backend"] != "cuda" for device in crossgemm.devices()):
        pytest.skip("crossgemm sees no GPU")


def command(function, *arguments):
    return [sys.executable, __file__, function.__name__, *arguments]


def multiply_beside_a_capture(mode):
    import torch

    x = torch.ones(64, device="cuda")
    a, results = integers(1024, 1024), []

    def multiply(size):
        results.append(crossgemm.matmul(a[:size], a, backend="cuda"))

    # The first call opens the device, the second takes more memory, the third finds all ready.
    for size in (16, 1024, 1024):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode=mode):
            y = x * 2
            thread = threading.Thread(target=multiply, args=[size])
            thread.start()
            thread.join()
            y += 1
        assert_equal(results.pop(), a[:size] @ a)
        x.fill_(size)
        graph.replay()
        assert y.tolist() == [2 * size + 1] * 64


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_host_product_and_another_threads_capture_both_succeed(mode):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    subprocess.run(command(multiply_beside_a_capture, mode), check=True, timeout=300)


def fill_the_gpu(spare_mib):
    """Holds all but that much of the GPU's memory until its input closes."""
    import cupy

    runtime, size = cupy.cuda.runtime, 1 << 36
    spare = runtime.malloc(int(spare_mib) << 20)
    while size >= 1 << 20:
        try:
            runtime.malloc(size)
        except runtime.CUDARuntimeError:
            size //= 2
    runtime.free(spare)
    print("full", flush=True)
    sys.stdin.read()


def multiply_on_a_full_gpu(spare_mib):
    """Long enough on one thread that `auto()` turns to the GPU, and at beta 1, so that a call which
    was begun there and repeated here would show."""
    a, out = integers(4096, 4096), integers(4096, 4096, seed=1)
    product, expected = a @ a, out.copy()
    for _ in range(6):
        crossgemm.matmul(a, a, out, beta=1, threads=1)
        expected += product
        assert_equal(out, expected)
    if spare_mib == "0":
        with pytest.raises((MemoryError, RuntimeError), match="memory"):
            crossgemm.matmul(a, a, out, "cuda", beta=1)
        assert_equal(out, expected)


@pytest.mark.parametrize("spare_mib", ["0", "600"], ids=["no room", "room for a context"])
def test_auto_works_on_a_gpu_that_another_process_has_filled(spare_mib):
    pytest.importorskip("cupy")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    settings = {"CROSSGEMM_BACKEND", "CROSSGEMM_REQUIRE_ACCELERATOR"}
    env = {name: value for name, value in os.environ.items() if name not in settings}
    with subprocess.Popen(command(fill_the_gpu, spare_mib), **pipes) as holder:
        assert holder.stdout.readline() == b"full\n"
        subprocess.run(command(multiply_on_a_full_gpu, spare_mib), check=True, timeout=300, env=env)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
