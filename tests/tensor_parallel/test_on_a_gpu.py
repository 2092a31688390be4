"""``Parallel(tensor=8)`` against real steps of DTensor on the mock GPU, under plans written with torch's own styles."""

import gc
from contextlib import nullcontext

import pytest
import torch

from analyzer import Training, estimate
from analyzer.predict.parallel import Parallel
from tests.mock_gpu import needs_mock_gpu, needs_modelled_torch, on_mock_gpu
from tests.tensor_parallel.ranks import needs_dtensor

transformers = pytest.importorskip("transformers")

RANKS, BATCH, LENGTH = 8, 2, 1024
COLWISE = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
ROWWISE = ["self_attn.o_proj", "mlp.down_proj"]
BY_SEQUENCE = {
    **dict.fromkeys(COLWISE, "colwise"),
    **dict.fromkeys(["embed_tokens", *ROWWISE], "rowwise_scatter_sequence"),
    **dict.fromkeys(["*layernorm", "norm"], "sequence_parallel"),
    **{"self_attn": "gather_sequence", "mlp": "gather_sequence", "lm_head": "colwise_parallel_loss"},
}
# Whether the sequence is divided, the training, and whether the weights are float32 under autocast.
CASES = [
    (False, None, False),
    (False, Training(), False),
    (False, Training(accumulate=2, checkpoint=True), True),
    (True, Training(), False),
    (True, Training(checkpoint=True), True),
]


def llama(mixed, trains):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=16000, use_cache=False)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to(torch.float32 if mixed else torch.bfloat16).train(trains)


def torchs_plan(by_sequence, divides_embedding):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as styles

    stream = {"output_layouts": Shard(1), "use_local_output": False} if by_sequence else {}
    block = {name: styles.ColwiseParallel() for name in COLWISE}
    block |= {name: styles.RowwiseParallel(**stream) for name in ROWWISE}
    ends = {"lm_head": styles.ColwiseParallel(output_layouts=Replicate())}
    if divides_embedding or by_sequence:
        ends["model.embed_tokens"] = styles.RowwiseParallel(input_layouts=Replicate(), **stream)
    if by_sequence:
        block["*layernorm"] = ends["model.norm"] = styles.SequenceParallel()
        block["mlp"] = styles.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        block["self_attn"] = styles.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        )
        ends["lm_head"] = styles.ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    return ends | {f"model.layers.*.{name}": style for name, style in block.items()}


def real_peak(mesh, by_sequence, training, mixed):
    from torch.distributed.tensor.parallel import loss_parallel, parallelize_module

    model = llama(mixed, training is not None)
    plan = torchs_plan(by_sequence, "model.embed_tokens" in model.tp_plan)
    parallelize_module(model, mesh, plan, src_data_rank=None).to_empty(device="cuda")
    ids = torch.ones(BATCH, LENGTH, dtype=torch.int64).cuda()
    if training is None:
        with torch.no_grad():
            model(input_ids=ids, labels=ids)
        return torch.cuda.max_memory_allocated()
    if training.checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    # Torch's foreach kernels take no mix of DTensors and plain tensors.
    kinds = {type(weight): [] for weight in model.parameters()}
    for weight in model.parameters():
        kinds[type(weight)].append(weight)
    optimizer = torch.optim.AdamW([{"params": weights} for weights in kinds.values()])
    for _ in range(2):
        for _ in range(training.accumulate):
            with loss_parallel() if by_sequence else nullcontext():
                with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
                    loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def real_peaks():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    mesh, peaks = init_device_mesh("cuda", (RANKS,)), []
    for case in CASES:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        peaks.append(real_peak(mesh, *case))
    return peaks


def predicted_peak(by_sequence, training, mixed):
    ids = torch.ones(BATCH, LENGTH, dtype=torch.int64)
    parallel = Parallel(tensor=RANKS, tensor_plan=BY_SEQUENCE if by_sequence else None)
    options = {"training": training, "parallel": parallel, "autocast": torch.bfloat16 if mixed else None}
    model = llama(mixed, training is not None)
    return estimate(model, (), {"input_ids": ids, "labels": ids}, gpu="h100", **options).memory.peak


@needs_dtensor
@needs_mock_gpu
@needs_modelled_torch
def test_peaks():
    assert [predicted_peak(*case) for case in CASES] == pytest.approx(on_mock_gpu(real_peaks), rel=0.05)
