"""Ends and experts that lie on a GPU, where the host never sees them."""

import pytest

import crossgemm

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")

EXPERTS, HIDDEN, WIDTH = 6, 256, 192


def normal(*shape):
    return (torch.randn(shape, device="cuda") / shape[-1] ** 0.25).bfloat16()


def captured(call):
    """A graph of the call, and the result that it writes."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def assert_close(result, expected):
    assert (result.float() - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_grouped_product_replays_with_new_ends(dtype):
    x, w = normal(300, HIDDEN), normal(EXPERTS, WIDTH, HIDDEN)
    ends = torch.arange(50, 301, 50, device="cuda", dtype=dtype)
    graph, result = captured(lambda: crossgemm.grouped_linear(x, w, ends))
    for sizes in ([0, 0, 300, 0, 0, 0], [1, 0, 7, 270, 22, 0]):
        ends.copy_(torch.tensor(sizes).cumsum(0))
        graph.replay()
        parts = [rows.float() @ own.float().T for rows, own in zip(x.split(sizes), w, strict=True)]
        assert_close(result, torch.cat(parts))


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_mixture_replays_with_new_experts_and_unknown_ones_add_nothing(tokens):
    x, weights = normal(tokens, HIDDEN), torch.rand(tokens, 3, device="cuda")
    gate_up, down = normal(EXPERTS, 2 * WIDTH, HIDDEN), normal(EXPERTS, HIDDEN, WIDTH)
    chosen = torch.zeros(tokens, 3, device="cuda", dtype=torch.int64)
    graph, result = captured(lambda: crossgemm.moe(x, gate_up, down, chosen, weights))
    gate, up = (x.float() @ gate_up.float().mT).chunk(2, -1)
    of_all = (torch.nn.functional.silu(gate) * up) @ down.float().mT
    for unknown in (None, -1, EXPERTS, 1 << 30):
        chosen.random_(EXPERTS)
        if unknown:
            chosen[:, 1] = unknown
        graph.replay()
        shares = [(weights * (chosen == expert)).sum(1, keepdim=True) for expert in range(EXPERTS)]
        assert_close(result, (torch.stack(shares) * of_all).sum(0))
        assert torch.equal(result, crossgemm.moe(x, gate_up, down, chosen, weights))
