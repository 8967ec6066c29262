"""What `test_torch_npu.py` runs in a process of its own."""

import copy

import pytest
import torch
import torch_npu

import crossgemm


def integers(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def test_a_product_stays_on_the_npu():
    a, b = integers(5, 40), integers(24, 40)
    product = crossgemm.matmul(a.npu(), b.npu().t(), bias=b[:, 0].npu())
    assert product.device == torch.device("npu:0")
    assert torch.equal(product.cpu(), a @ b.t() + b[:, 0])


def test_each_call_takes_the_current_stream(monkeypatch):
    a = integers(8, 8).npu()
    for _ in range(2):
        monkeypatch.setattr(torch.npu, "stream", torch_npu.Stream())
        crossgemm.matmul(a, a)
        assert torch.npu.stream.times_asked == 1


def test_copies_that_the_call_makes_are_launched_before_it():
    a, b = integers(8, 8), integers(8, 8) + 1
    assert torch.equal(crossgemm.matmul(a.half().npu(), b.npu()).cpu(), a @ b)
    same = a.npu()
    assert torch.equal(crossgemm.matmul(same, b.npu(), out=same, beta=1).cpu(), a @ b + a)


def test_nz_storage_is_refused():
    plain = integers(16, 16).npu()
    nz = torch_npu.npu_format_cast(plain, torch_npu.NZ)
    calls = [
        lambda: crossgemm.matmul(plain, nz),
        lambda: crossgemm.matmul(plain, plain, out=nz),
        lambda: crossgemm.linear(plain, plain, residual=nz),
        lambda: crossgemm.pack(nz),
    ]
    for call in calls:
        with pytest.raises(
            BufferError, match=r"internal format 29; pass torch_npu.npu_format_cast"
        ):
            call()


def test_weights_are_packed_on_the_npu():
    x, w = integers(3, 128), integers(16, 128)
    for packed in crossgemm.pack(w.npu(), "int8"), crossgemm.pack(w, "int8", "npu:0"):
        assert packed.device == "ascend-sim:0"
        expected = x @ torch.from_numpy(packed.dequantize()).t()
        torch.testing.assert_close(crossgemm.linear(x.npu(), packed).cpu(), expected)


def test_host_and_npu_tensors_do_not_mix():
    with pytest.raises(ValueError, match="npu:0"):
        crossgemm.matmul(integers(2, 2), integers(2, 2).npu())


def test_gradients_and_autocast():
    a, b = integers(4, 8), integers(8, 6)
    leaf = a.npu().requires_grad_()
    crossgemm.matmul(leaf, b.npu()).backward(torch.ones(4, 6).npu())
    assert torch.equal(leaf.grad.cpu(), torch.ones(4, 6) @ b.t())
    with torch.autocast("npu", torch.float16):
        assert crossgemm.matmul(leaf, b.npu()).dtype == torch.float16


@pytest.mark.parametrize("format", [None, "int8"])
@torch.no_grad()
def test_a_patched_model(format, monkeypatch):
    monkeypatch.setattr("crossgemm.torch._warm.ROWS", (1, 8))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.SiLU(), torch.nn.Linear(48, 16))
    x, on_cpu = torch.randn(5, 32), crossgemm.torch.patch(copy.deepcopy(model), format)
    patched, asked = crossgemm.torch.patch(model.to("npu"), format), torch.npu.stream.times_asked
    output = patched(x.npu())
    assert torch.npu.stream.times_asked == asked + 2
    torch.testing.assert_close(output.cpu(), on_cpu(x))
