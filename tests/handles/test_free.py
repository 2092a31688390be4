import torch
import torch.nn.functional as F
from torch import nn

from tests.handles.tables import case, table_test

SHAPE = (3, 5)

test_forward = table_test(
    {
        "views": case(lambda x: x.t().reshape(-1)[2:].unsqueeze(0).expand(2, -1).contiguous().chunk(2), SHAPE),
        "copies": case(lambda x: torch.cat([x, x.flip(0).roll(1).tril()]).repeat(2, 1).double(), SHAPE),
        "padding": case(lambda x: F.pad(F.pad(x, (1, 2)), (1, 1), mode="reflect"), SHAPE),
        "selection": case(lambda x: torch.where((x > 0.5) & (x != 1), x, 0.0).masked_fill(x.isnan(), 1), SHAPE),
        "sorting": case(lambda x: (x.sort()[0], x.topk(2)[0], x.argmax()), SHAPE),
        "look_up": case(nn.Embedding(16, 7), torch.arange(5)),
        "creation": case(lambda x: (torch.zeros_like(x), x.new_ones(3), torch.arange(4.0), torch.randn_like(x)), SHAPE),
        "shuffle": case(nn.PixelShuffle(2), (1, 8, 3, 5)),
        "fake_quantize": case(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), SHAPE),
    }
)
