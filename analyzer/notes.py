"""What a report has to say beside its numbers. A note is data, and is put into words only when it is shown."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class NoteKind(Enum):
    """Each kind with its wording, in which ``place`` names the note's module."""

    DEPENDS_ON_DATA = "The count depends on the data: {place} needs values for {detail}."
    ASSUMED_ONES = (
        "The count depends on the data: {place} needs values for {detail}, and integer inputs on the meta device were "
        "taken to be all ones (a mask with no padding)."
    )
    ASSUMED_TOKENS = (
        "Without the weights' values the tokens that are generated cannot be known. None was taken to end the text, so "
        "it runs to the length asked for."
    )
    BALANCED_ROUTING = (
        "Without the weights' values the routing cannot be known. In {place} and layers like it, the tokens were "
        "spread evenly over the {detail} experts."
    )
    BLANK_PICTURE = "The picture's pixels were not computed. It was taken to be black, and to pass any safety checker."
    PLACEHOLDERS = (
        "Without the weights' values {place} got placeholder values for {detail}. What is made from them means "
        "nothing, and they were taken to decide no work."
    )
    RANDOM_BRANCH = (
        "The count is for one random draw: {place} acts on {detail}, as when layers are dropped at random in training. "
        "Another run may skip other layers."
    )
    USES_AUTOGRAD = "The forward pass uses autograd itself; what that runs is counted as forward work."
    RAN_FOR_REAL = (
        "The model was run for real, since stand-ins failed in {detail}. Work that it does outside torch's operators "
        "is not counted."
    )
    ASKS_FOR_CUDA = "The model is analysed as on CUDA, since {place} asks for that ({detail})."
    NOT_AS_ON_CUDA = "The model had to run for real on the CPU, so the memory is the CPU's and not CUDA's."
    RESTORED_AUTOCAST = "Torch turned CUDA's autocast off for want of a GPU. The analysis has it on, as the code asks."
    DROPPED_AUTOCAST = (
        "CUDA's autocast is off around the analysis. If it was meant to be on, torch has turned it off for want of a "
        "GPU; put it inside the model, or ask estimate for autocast."
    )
    OTHER_DEVICES_AUTOCAST = "Autocast is on for {detail}, and has no effect on the device of this analysis."
    TRAINED_IN_EVAL_MODE = "The model is in eval mode, so dropout keeps no masks. Call model.train() if training does."
    NO_MASTER_WEIGHTS = "No master weights are added, since no trained parameter is narrower than float32."
    FAST_PATH = (
        "In eval mode torch takes its fast path in {place}, whose memory is modelled only roughly. With a mask it "
        "holds copies of the score matrix; torch.backends.mha.set_fastpath_enabled(False) avoids that."
    )
    UNREAD_AUTOCAST = (
        "In {place}, a block of CUDA's autocast is off. If it was meant to be on, torch turned it off for want of a "
        "GPU when it was made; make it inside forward, or ask estimate for autocast."
    )
    CUDNN_RECURRENT = "What cuDNN takes for a recurrent layer is a rule of thumb here, so the real figure may differ."
    NO_RATES = "No time is predicted, since the GPU {detail} is given without its peak_flops or its bandwidth."
    MASKED_ATTENTION = (
        "Attention takes {detail} of the time, and is given a mask as a tensor, so it skips no work and cannot use "
        "flash attention. With is_causal in the mask's place it would be faster. transformers makes a mask for "
        "padding, and for a sliding window that the text reaches."
    )
    BLOCK_MASK = (
        "Flex attention is timed by the pairs that its mask allows, as if they lay in whole blocks. A mask that is "
        "scattered over many blocks, or that is only in score_mod, takes longer."
    )
    PARTLY_COMPILED = (
        "Only a part of the model is compiled, starting with {place}, and all of it is predicted as eager. Ask for "
        "the compiled estimate to have all of it fused."
    )
    TIMED_AS_PLAIN_WEIGHTS = (
        "Weights of class {detail} are timed as plain floating-point ones. The time has neither their smaller size, "
        "nor their unpacking, nor any 8-bit products."
    )
    QUANTIZED_KERNELS = "The time is for quantized weights that are {detail}. Libraries' kernels differ widely."
    WORK_ON_HOST = "The time leaves out work on CPU tensors, which may take longer. Most of it is {detail} in {place}."
    NO_BFLOAT16 = "The GPU {detail} has no bfloat16 hardware, and no fused attention for it; float16 has both."
    MAY_DIFFER = "A real run may differ from this one on stand-ins: {detail}."
    CAUGHT_ERROR = "The model caught an error that real tensors might not raise: {detail}"
    MEMORY_ESCAPES = (
        "In {place} a tensor's memory goes to code outside torch, such as NumPy or a kernel of its own; work done "
        "there is not counted."
    )
    UNFUSED_ATTENTION = (
        "Attention in {place} has no fused kernel on {detail} for these arguments, so its memory includes the whole "
        "score matrix."
    )
    WRITTEN_OUT_ATTENTION = (
        "Attention in {place} is written as plain products, so its memory includes the whole score matrix, which a "
        "fused kernel would not hold."
    )
    LONGEST_LENGTHS = "The sequence lengths in {place} are not known, so each sequence counts as the longest."
    UNKNOWN_PAIRS = "effective_macs counts attention in {place} as dense, since its mask {detail}."
    TEXTBOOK_COUNT = (
        "{detail} in {place} iterates until it converges. Its flops are the textbook count for a typical matrix."
    )
    WRAPPED_WEIGHTS = "Weights of class {detail} were differentiated as plain floating-point ones."
    PACKED_WEIGHTS = (
        "In {place}, {detail!r} looks like a weight that is packed or kept as a buffer. params leaves out such a "
        "buffer, and counts a packed parameter by its stored elements."
    )
    UNREGISTERED_WEIGHTS = (
        "params leaves out {detail} parameters that the model reaches only through a plain list, dict or attribute. If "
        "they are its own, put them in an nn.ModuleList or nn.ModuleDict."
    )
    BUILT_IN_THE_CALL = (
        "params leaves out {detail} parameters of modules that the call builds for itself, and they have no rows. "
        "Their work counts toward the caller, with that of making their weights. Build them before the call."
    )
    FIRST_OPTIMIZER_STEP = (
        "The call takes its optimizer's first step, which makes the optimizer's state. Later calls begin with that "
        "state, and may need more memory. To count it, pass a function that returns the loss, with optimizer= or "
        "training=."
    )
    SHARED_STORAGE = "params counts {detail} elements twice, since separate Parameters share their memory."
    COMPLEX_WEIGHTS = "params counts a complex number as one, though it is two real ones."
    FROZEN_WEIGHTS = (
        "The parameters of a frozen TorchScript model are its floating-point constants. Freezing folds batch norms "
        "away, merges equal tensors and makes buffers constants too, so the original's count may differ."
    )
    SCRIPT_CONSTANTS = (
        "params leaves out {detail} floating-point numbers that the TorchScript graph holds as constants."
    )
    UNTIED_ON_DISK = "Offloading wrote each weight to a file of its own, so tied ones may count more than once."
    OFFLOADED_WEIGHTS = "Some weights are offloaded. The memory is that of the model with all of them loaded."
    SCRIPTED_CHILDREN = (
        "Inside a TorchScript module, an operator counts toward the child whose weight it uses, and otherwise toward "
        "that module itself."
    )
    HANDLE_IS_FORWARD_ONLY = (
        "A handle for a module class replaces its forward work only; its backward and recompute work is counted from "
        "the operators that ran."
    )
    PRODUCTS_IN_LOSS = "The products in loss= are not in the forward count, but their gradients count."
    ONLY_WITH_GRADIENTS = (
        "The forward count leaves out {place}, which runs only when gradients are on; its backward work counts."
    )
    SKIPPED_STEPS = (
        "Only {detail} steps of decoding were traced. The others lie on straight lines between those, and are counted "
        "exactly."
    )
    NOT_A_SERVING_ENGINE = (
        "This is the model's own generate, for one batch, and not a serving engine such as vLLM, which has a paged "
        "cache, fused kernels and continuous batching, and is faster."
    )
    EXPANDS_CACHE = (
        "At each step of decoding, {place} computes again on the whole cache, which is {detail} of the MACs of "
        "decoding. A serving engine avoids that, as by folding the expansion of a latent cache into the query."
    )
    OWN_VALUES_RECEIVED = "Nothing was sent, so what {place} gets from other ranks was taken to be this rank's own."
    OWN_COLLECTIVES = (
        "The model calls collectives itself. If it also splits its weights among the ranks by hand, params counts "
        "only this rank's part."
    )
    COMMUNICATION_HOOK = "DDP has a communication hook, which was not run. comm_bytes counts the gradients as they are."
    ONE_REPLICA = (
        "The prediction is for this rank of a job. Samples and tokens are not the whole job's, but those of one "
        "replica, which was taken to have {detail}."
    )
    NO_CACHE = "The model generates without a cache, so each step computes on the whole text again."
    COMPILED_GENERATION = (
        "transformers does not compile this generation by itself, as with beam search or a cache that grows. The "
        "prediction is for the whole call fused, without CUDA graphs, which real code may not reach."
    )
    COMPILED_DECODING = (
        "As in transformers, only the steps of decoding are compiled, over a static cache and with CUDA graphs. The "
        "prefill is eager, and the time to compile is left out."
    )


class Note(NamedTuple):
    kind: NoteKind
    module: int = 0
    detail: str = ""

    def text(self, place: str) -> str:
        return self.kind.value.format(place=place, detail=self.detail)
