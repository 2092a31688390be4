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

test_inverse_stft = table_test(
    {
        # 2 x 6 frames of 16 points, 4 apart
        "windowed": case(
            lambda x, window: torch.istft(x, 16, window=window),
            torch.rand(2, 9, 6, dtype=torch.cfloat),
            torch.hann_window(16),
            flops=2 * 6 * (5 * 16 * 4 // 2 + 16 + 2 * 16) + 2 * (5 * 4),
        ),
    },
    tracers=("dispatch", "jit"),
)
