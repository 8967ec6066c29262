"""The operators in eager PyTorch: gradients, autocast and `torch.func`."""

from torch_support import each_case, on_each_device, torch


@on_each_device
@each_case
def test_the_gradients_are_pytorchs(case, device):
    tensors, others = case.make(device)
    result = case(tensors, others)
    with torch.no_grad():
        assert torch.equal(result, case(tensors, others))
    case.assert_right(result, tensors, others)


@on_each_device
@each_case
def test_a_call_compiles_whole(case, device):
    torch.compiler.reset()
    tensors, others = case.make(device)
    compiled = torch.compile(
        lambda *arguments: case(*arguments), fullgraph=True, backend="aot_eager"
    )
    case.assert_right(compiled(tensors, others), tensors, others)
