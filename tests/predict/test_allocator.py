"""The model of the caching allocator, against arithmetic and against torch's own on the mock GPU."""

import random
from itertools import accumulate, pairwise

import pytest

from analyzer.predict.allocator import Allocator
from tests.mock_gpu import needs_mock_gpu, on_mock_gpu

KIB, MIB = 2**10, 2**20
DEVICE_MEMORY = 1024 * MIB
EDGES = [edge + off for edge in (512, MIB, 2 * MIB, 9 * MIB, 10 * MIB, 19 * MIB, 20 * MIB) for off in (-1, 0, 1)]
# name: (seed, the most bytes that are in use at once)
SEQUENCES = {
    **{f"roomy-{seed}": (seed, 150 * MIB) for seed in range(6)},
    **{f"tight-{seed}": (seed, (600 + 40 * (seed - 6)) * MIB) for seed in range(6, 18)},
}


def served(requests, capacity=2**40):
    allocator = Allocator(capacity)
    return allocator.run(requests), allocator


@pytest.mark.parametrize(
    ("nbytes", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 2 * 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # the remainder is too small to be split off
    ],
)
def test_one_request(nbytes, allocated, reserved):
    changes, allocator = served([("a", nbytes)])
    assert (changes, allocator.reserved) == ([allocated], reserved)


def test_free_neighbours_merge_but_segments_do_not():
    within = [("a", 6 * MIB), ("b", 7 * MIB), ("c", 5 * MIB), ("a", 0), ("c", 0), ("b", 0), ("d", 20 * MIB)]
    assert served(within)[1].reserved == 20 * MIB
    across = [("a", 12 * MIB), ("b", 14 * MIB), ("a", 0), ("b", 0), ("c", 26 * MIB)]
    assert served(across)[1].reserved == (12 + 14 + 26) * MIB


def test_unused_segments_go_back_only_when_there_is_no_room():
    requests = [("a", 30 * MIB), ("b", KIB), ("c", 12 * MIB), ("a", 0), ("b", 0), ("d", 40 * MIB)]
    assert served(requests, capacity=(30 + 2 + 12 + 40) * MIB)[1].reserved == (30 + 2 + 12 + 40) * MIB
    assert served(requests, capacity=(30 + 2 + 12 + 40) * MIB - 1)[1].most_reserved == (12 + 40) * MIB


def test_a_stream_cannot_use_anothers_free_blocks_until_they_go_back():
    for capacity, reserved in ((60 * MIB, (30 + 30) * MIB), (59 * MIB, 30 * MIB)):
        allocator = Allocator(capacity)
        allocator.run([("a", 30 * MIB), ("a", 0)], stream="side")
        allocator.run([("a", 30 * MIB)])
        assert allocator.most_reserved == reserved


def test_a_segment_with_a_block_in_use_stays_and_the_run_goes_over():
    requests = [("a", 40 * MIB), ("a", 0), ("b", 2 * MIB), ("c", 50 * MIB), ("c", 0), ("b", 0), ("d", 52 * MIB)]
    allocator = served(requests, capacity=60 * MIB)[1]
    assert (allocator.most_reserved, allocator.reserved) == ((40 + 50) * MIB, 52 * MIB)


def random_requests(seed, most):
    """Sizes repeat, as a model's do, so that free blocks of equal size compete."""
    rng = random.Random(seed)
    sizes = [*rng.sample(EDGES, 8), *(int(2 ** rng.uniform(0, 26)) for _ in range(16))]
    requests, in_use = [], {}
    for name in range(700):
        nbytes = rng.choice(sizes) if rng.random() < 0.9 else rng.randrange(1, most // 6)
        while in_use and (rng.random() < 0.3 or sum(in_use.values()) + nbytes > most):
            requests.append((freed := rng.choice(list(in_use)), 0))
            del in_use[freed]
        requests.append((name, nbytes))
        in_use[name] = nbytes
    return requests


def serve_with_torch():
    """For each sequence: (allocated, reserved) after each request, up to one that is out of memory."""
    import torch

    results = {}
    for sequence, arguments in SEQUENCES.items():
        tensors, figures = {}, []
        for name, nbytes in random_requests(*arguments):
            try:
                tensors[name] = torch.empty(nbytes, dtype=torch.uint8, device="cuda") if nbytes else None
            except torch.cuda.OutOfMemoryError:
                break
            stats = torch.cuda.memory_stats_as_nested_dict()
            figures.append((stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]))
        results[sequence] = figures
        tensors.clear()
        torch.cuda.empty_cache()
    return results


@pytest.fixture(scope="module")
def measured():
    return on_mock_gpu(serve_with_torch, memory=DEVICE_MEMORY)


@needs_mock_gpu
@pytest.mark.parametrize("sequence", SEQUENCES)
def test_every_figure_and_the_first_failure_are_torchs(measured, sequence):
    allocator, changes, reserved = Allocator(DEVICE_MEMORY), [], []
    for request in random_requests(*SEQUENCES[sequence]):
        changes += allocator.run([request])
        if allocator.most_reserved > DEVICE_MEMORY:
            break
        reserved.append(allocator.reserved)
    assert list(zip(accumulate(changes), reserved)) == measured[sequence]


@needs_mock_gpu
def test_the_sequences_cover_plenty_of_room_recovery_and_failure(measured):
    outcomes = set()
    for sequence, figures in measured.items():
        released = any(after[1] < before[1] for before, after in pairwise(figures))
        outcomes.add((released, len(figures) == len(random_requests(*SEQUENCES[sequence]))))
    assert outcomes >= {(False, True), (True, True), (True, False)}
