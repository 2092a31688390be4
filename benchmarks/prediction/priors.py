"""Where the fit starts from, and stays where the measurements say nothing.

Cycles follow from a kernel's instructions: a multiprocessor issues 128 a cycle, so 0.25 cycles is 32 for each element.
"""

SHARED = {
    "tensor, A100": 0.85,
    "tensor, H100": 0.9,
    "tensor, B200": 0.9,
    "tensor, other chips": 0.95,
    "float32, 64 lanes": 0.95,
    "float32, 128 lanes": 0.75,
    "memory": 0.88,
    "memory, GDDR6": 0.9,
    "memory with error correction in GDDR": 0.78,
    "pJ per tensor FLOP, A100": 0.7,  # each as if made in a 5 nm process
    "pJ per tensor FLOP, H100": 0.7,
    "pJ per tensor FLOP, B200": 0.6,
    "pJ per tensor FLOP, other chips": 1.2,
    "pJ per float32 FLOP, 64 lanes": 11.0,
    "pJ per float32 FLOP, 128 lanes": 7.0,
    "growth of float32's energy": 0.5,
    "overlap": 2.5,
    "microseconds to start a kernel": 2.5,
}
# Memory has to be refreshed, and turned between reading and writing, so no copy reaches its bandwidth.
CEILINGS = {name: 0.95 for name in SHARED if name.startswith("memory")}
CEILINGS |= {name: 1 for name in SHARED if name.startswith(("tensor", "float32"))}


def _product(arithmetic, memory=0.9, per_element=1 / 128):
    return {"arithmetic": arithmetic, "memory": memory, "per_element": per_element}


def _stream(memory, per_element, per_row=None):
    return {"memory": memory, "per_element": per_element} | ({"per_row": per_row} if per_row else {})


FAMILIES = {
    "product": {"memory": 0.95, "per_element": 1 / 128},  # it defines a GPU's share of its peak
    "unaligned product": _product(0.7, 0.8, 1 / 16),
    "float32 product": {"memory": 0.9, "per_element": 1 / 32},
    "8-bit product": _product(0.8),
    "4-bit product": _product(0.7),
    "weight-only product": _product(0.8, 0.87) | {"per_row": 0.038},  # memory and per_row are from decoding.py
    "other product": {"arithmetic": 0.6, "memory": 0.8},
    "recurrent": _product(0.8),
    "convolution": _product(0.95),
    "convolution backward": _product(0.85),
    "unaligned convolution": _product(0.7, 0.6),
    "unaligned convolution backward": _product(0.6, 0.5),
    "1x1 convolution, channels first": _product(0.9, 0.8),
    "unaligned 1x1 convolution, channels first": _product(0.7, 0.6),
    "first convolution": _product(0.6, 0.6),
    "first convolution backward": {"memory": 0.5, "per_row": 100},  # so few weights leave the tiles idle
    "grouped convolution": _product(0.7, 0.7),
    "grouped convolution backward": _product(0.5, 0.5),
    "float32 convolution": _product(0.85, 0.8, 1 / 32),
    "depthwise convolution": _stream(0.8, 0.03, 0.1),
    "depthwise convolution backward": _stream(0.6, 0.05, 0.2),
    "unaligned depthwise convolution": _stream(0.7, 0.1, 0.3),
    "unaligned depthwise convolution backward": _stream(0.6, 0.3, 0.3),
    "wide depthwise convolution": _stream(0.7, 0.1, 0.3),
    "wide depthwise convolution backward": _stream(0.6, 0.3, 0.3),
    "depthwise convolution, channels first": _stream(0.7, 0.03, 0.2),
    "depthwise convolution, channels first backward": _stream(0.6, 0.05, 0.3),
    "torch's depthwise convolution": _stream(0.8, 0.12, 0.8),
    "torch's depthwise convolution backward": _stream(0.8, 0.25, 0.8),
    "layout change": _stream(0.9, 0.2),
    "flash attention": _product(0.65, 0.9, 0.08) | {"per_row": 4000},
    "flash attention backward": _product(0.58, 0.4, 0.2) | {"per_row": 8000},  # FlashAttention-2 reports 0.9 of that
    "efficient attention": _product(0.65, 0.8, 0.2) | {"per_row": 1500},
    "efficient attention backward": _product(0.3, 0.4, 0.4) | {"per_row": 3000},
    "batch norm": _stream(0.9, 0.1, 30),
    "batch norm, channels last": _stream(0.9, 0.1),
    "batch norm in training": _stream(0.8, 0.15, 30),
    "batch norm in training, channels last": _stream(0.85, 0.1),
    "layer norm": _stream(0.9, 0.3, 250),
    "group norm": _stream(0.8, 0.4, 300),
    "softmax": _stream(0.95, 0.25, 20),
    "long softmax": _stream(0.8, 0.5, 500),
    "reduction": _stream(0.9, 0.15, 30),
    "reduction across rows": _stream(0.8, 0.15),
    "reduction, channels last": _stream(0.6, 0.15),
    "element-wise": {"per_element": 0.04},  # it defines a GPU's share of its bandwidth
    "costly element-wise": _stream(0.99, 0.25),
    "cast": _stream(0.95, 0.15),
    "strided element-wise": _stream(0.9, 0.55),
    "transposing": _stream(0.7, 1.0),
    "concatenation": _stream(0.85, 0.4),
    "concatenation, channels last": _stream(0.85, 0.8),
    "random numbers": _stream(0.9, 0.3),
    "pooling": _stream(0.8, 0.15, 1.0),
    "pooling, channels last": _stream(0.8, 0.15, 1.0),
    "resampling": _stream(0.7, 1.0),
    "interpolation": _stream(0.7, 1.5),
    "indexing": _stream(0.7, 0.6),
    "sorting": _stream(0.6, 1.0),
    "optimizer": {"memory": 0.92},
    "fused element-wise": _stream(0.98, 0.05, 0.01),
    "fused transposing": _stream(0.85, 0.2, 0.01),
    "fused reduction": _stream(0.9, 0.15, 0.01),
    "transfer": {"memory": 0.99},
    "other": {"arithmetic": 0.3, "memory": 0.5},
    "unknown": {"memory": 0.99},
}
# These stay as they are. The first has a fit of its own. Only the runs on torch 1.12 have much of the second, and a fit
# gives it those runs' other errors.
FIXED = ("weight-only product", "reduction across rows")
