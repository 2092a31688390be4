from functools import partial

import torch
from torch import nn

from tests.handles.tables import case, table_test

SHAPE, N = (3, 5), 3 * 5
INTS = torch.arange(1, 16).reshape(SHAPE)
COMPLEX = torch.ones(SHAPE, dtype=torch.cfloat)

test_arithmetic = table_test(
    {
        "broadcast": case(torch.add, (3, 1), (5,), flops=N),
        "alpha": case(partial(torch.sub, alpha=2), SHAPE, SHAPE, flops=2 * N),
        "python_numbers": case(lambda x: (1 - x * 2) / 3, SHAPE, flops=3 * N),
        "in_place": case(lambda x: x.clone().mul_(x).add_(1), SHAPE, flops=2 * N),
        "transcendental": case(lambda x: x.exp().sin().rsqrt() ** 3, SHAPE, flops=4 * N),
        "by_tag": case(torch.special.i0e, SHAPE, flops=N),
        "one_bound": case(partial(torch.clamp, min=0), SHAPE, flops=N),
        "two_bounds": case(partial(torch.clip, min=0, max=1), SHAPE, flops=2 * N),
        "maximum": case(torch.max, (3, 1), (5,), flops=N),
        "addcmul": case(partial(torch.addcmul, value=0.5), SHAPE, SHAPE, SHAPE, flops=3 * N),
        "lerp": case(torch.lerp, SHAPE, SHAPE, SHAPE, flops=3 * N),
        "cross": case(torch.linalg.cross, (5, 3), (5, 3), flops=3 * N),
        "integers": case(lambda i: (i * i + 1) // 2 % 3, INTS),
        "integers_to_floats": case(lambda i: i / 2, INTS, flops=N),
        "complex_sum": case(lambda z: z + z, COMPLEX, flops=2 * N),
        "complex_product": case(lambda z: z * z, COMPLEX, flops=6 * N),
        "complex_by_real": case(lambda z: z * 2.0, COMPLEX, flops=2 * N),
        "complex_quotient": case(lambda z: z / z, COMPLEX, flops=11 * N),
        "complex_magnitude": case(torch.abs, COMPLEX, flops=4 * N),
        "dropout": case(nn.Dropout(), SHAPE, flops=N),
        "dropout_eval": case(nn.Dropout().eval(), SHAPE),
        "dropout_of_nothing": case(nn.Dropout(0.0), SHAPE),
    }
)

test_lists = table_test(
    {
        "add": case(lambda a, b: torch._foreach_add([a, b], [a, b], alpha=2), SHAPE, (7,), flops=2 * (N + 7)),
        "in_place": case(lambda a, b: torch._foreach_sqrt_([a.clone(), b.clone()]), SHAPE, (7,), flops=N + 7),
        "norm": case(lambda a, b: torch._foreach_norm([a, b]), SHAPE, (7,), flops=2 * (N + 7)),
    },
    tracers=("dispatch",),
)
