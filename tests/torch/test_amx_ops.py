import pytest
import torch
from torch import nn

from tests.formats.layouts.amx.saved import assert_same_tensors, packed
from weighbridge import WeighbridgeError
from weighbridge.torch.amx_ops import amx_pack_module

ops = torch.ops.weighbridge


def weight_of(shape, dtype):
    torch.manual_seed(0)
    return (torch.rand(shape) * 200 - 100).to(torch.int8).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
def test_the_bytes_are_those_of_inductors_packer(dtype):
    import torch._inductor.lowering
    from torch._inductor.codegen.cpp_gemm_template import CppGemmTemplate
    from torch._inductor.codegen.cpp_micro_gemm import LayoutType

    class MicroGemm:
        def get_b_layout(self):
            return LayoutType.VNNI4 if dtype == torch.int8 else LayoutType.VNNI2

        def is_woq_int4(self):
            return False

    weight, size = weight_of((96, 160), dtype), [3, 160, 32]
    blocked = CppGemmTemplate.block_weight(weight.t(), size, 0)
    expected = CppGemmTemplate.pack_vnni_weight(blocked, MicroGemm(), size)
    blocks = ops.amx_pack(weight).view(3, -1)
    assert torch.equal(blocks[:, : 160 * 32], expected.reshape(3, -1))


@pytest.mark.parametrize(
    ("shape", "dtype", "scales"),
    [
        ((48, 32), torch.bfloat16, False),
        ((2, 32, 64), torch.int8, False),
        ((32, 16), torch.uint8, False),
        ((8, 32), torch.float16, False),
        ((2, 32, 3), torch.uint8, True),
    ],
)
def test_the_ops_invert_each_other_and_their_fakes_agree(shape, dtype, scales):
    weight = weight_of(shape, dtype)
    result = ops.amx_pack(weight, scales)
    assert torch.equal(ops.amx_unpack(result, scales).to(dtype), weight)
    for op, value in ((ops.amx_pack, weight), (ops.amx_unpack, result)):
        torch.library.opcheck(op, (value, scales), test_utils=("test_schema", "test_faketensor"))


def test_the_ops_compile_into_one_graph():
    def there_and_back(weight):
        return ops.amx_unpack(ops.amx_pack(weight.T))

    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager", dynamic=True)
    weight = weight_of((64, 32), torch.int8)
    assert torch.equal(compiled(weight), weight.T)


def test_a_live_module_keeps_its_parameters_attributes():
    module = nn.Linear(48, 64, dtype=torch.bfloat16)
    module.weight.output_dim = module.bias.output_dim = 0
    expected = {"weight": packed(module.weight.T), "bias": module.bias.detach().float()}
    assert amx_pack_module(module, ["weight"], [(0, 1)]) is module.use_intel_amx_backend is True
    assert_same_tensors(module.state_dict(), expected)
    assert module.weight.output_dim == module.bias.output_dim == 0
    assert not module.weight.requires_grad
    with pytest.raises(WeighbridgeError, match="already packed"):
        amx_pack_module(module)


def test_one_weight_that_does_not_qualify_leaves_the_whole_module():
    module = nn.Linear(32, 32, dtype=torch.bfloat16)
    module.w2 = nn.Parameter(weight_of((2, 32, 48), torch.bfloat16))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.warns(UserWarning, match="in w2, its 48 input channels"):
        assert amx_pack_module(module, ["weight", "w2"]) is module.use_intel_amx_backend is False
    assert_same_tensors(module.state_dict(), before)


def test_float32_is_cast_with_a_warning_and_other_devices_are_left():
    module = nn.Linear(32, 32)
    with pytest.warns(UserWarning, match="cast to bfloat16"):
        assert amx_pack_module(module)
    assert module.weight.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="not on the CPU"):
        assert not amx_pack_module(nn.Linear(32, 32, device="meta"))


@pytest.mark.parametrize("arguments", [(["w13_weight"],), ([],), (["weight"], [None, None])])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(WeighbridgeError, match="weight_names"):
        amx_pack_module(nn.Linear(32, 32), *arguments)
