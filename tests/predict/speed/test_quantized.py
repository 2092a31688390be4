import torch
from torch import nn

from analyzer import analyze
from analyzer.trace.weights.quantized import mark_packed
from handles.packing import Packing
from tests.nets import Net
from tests.predict.speed.cards import card, demands, floats, halves

N, K = 384, 256
STORED = N * K // 2 + 1000


def layer(**packing):
    linear = nn.Linear(K, N, bias=False, device="meta", dtype=torch.float16).requires_grad_(False)
    mark_packed(linear.weight, Packing(STORED, N * K, **packing))
    return linear


def brief(found):
    return [(demand.family, demand.dtype, demand.bytes) for demand in found]


def test_few_rows_read_the_stored_bytes_and_unpack_each_number_once():
    (found,) = demands(layer(), halves(3, K))
    assert brief([found]) == [("weight-only product", "float16", STORED + 2 * 3 * (K + N))]
    assert (found.flops, found.rows) == (2 * 3 * N * K, N * K)


def test_the_weight_may_be_either_operand():
    model = Net(lambda m, x: m.fc.weight @ x.T, fc=layer())
    assert demands(model, halves(3, K)) == demands(layer(), halves(3, K))


def test_many_rows_unpack_the_weight_into_a_temporary():
    assert brief(demands(layer(fused_rows=8), halves(9, K))) == [
        ("cast", "float32", STORED + 2 * N * K),
        ("product", "float16", 2 * N * K + 2 * 9 * (K + N)),
    ]
    for rows, temporary in ((8, 0), (9, 2 * N * K)):
        assert analyze(layer(fused_rows=8), halves(rows, K)).memory.peak == STORED + 2 * rows * (K + N) + temporary


def test_a_narrow_product_needs_the_hardware():
    assert brief(demands(layer(compute="float8"), halves(2000, K), gpu=card(capability=9.0))) == [
        ("cast", "float32", (2 + 1) * 2000 * K),
        ("8-bit product", "float8", STORED + 2000 * (K + 2 * N)),
    ]
    assert [demand.family for demand in demands(layer(compute="float8"), halves(2000, K))] == ["weight-only product"]


def test_gradients_are_not_narrowed():
    model = Net(lambda m, x: m.fc(x * m.scale), fc=layer(compute="int8"), scale=nn.Parameter(halves(K)))
    products = [demand.dtype for demand in demands(model, halves(3, K), backward=True) if demand.flops]
    assert products == ["int8", "float16"]


def test_a_cast_of_the_weight_is_no_kernel():
    model = Net(lambda m, x: x @ m.fc.weight.float().T, fc=layer())
    assert brief(demands(model, floats(3, K))) == [("weight-only product", "float32", STORED + 4 * 3 * (K + N))]
