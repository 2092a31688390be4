from functools import partial

import torch

from tests.handles.tables import case, table_test

test_forward = table_test(
    {
        "fft": case(torch.fft.fft, torch.ones(3, 16, dtype=torch.cfloat), flops=3 * 5 * 16 * 4),
        "rfft": case(torch.fft.rfft, (3, 16), flops=3 * 5 * 16 * 4 // 2),
        "rfft_padded": case(partial(torch.fft.rfft, n=32), (3, 16), flops=3 * 5 * 32 * 5 // 2),
        "rfft2": case(torch.fft.rfft2, (3, 4, 16), flops=3 * 5 * 64 * 6 // 2),
        "irfft": case(torch.fft.irfft, torch.ones(3, 9, dtype=torch.cfloat), flops=3 * (5 * 16 * 4 // 2 + 16)),
    }
)
