"""A search for plans, beside one analysis of the same training step."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.timing, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# In a process of its own, for the peak of its memory. getrusage would give the parent's peak, which a child inherits.
SEARCH = """
import sys, time
import torch
from analyzer import analyze, plan
from benchmarks import zoo

def measured(run):
    start = time.process_time()
    run()
    peak = 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
    return time.process_time() - start, peak

model, ids = zoo.llama(zoo.LLAMA_70B, dtype=torch.bfloat16).train(), zoo.tokens(8192)["input_ids"]
batch = {"input_ids": ids, "labels": ids, "use_cache": False}
step, before = sorted(measured(lambda: analyze(model, (), batch, backward=True)) for _ in range(5))[2]
gpus, global_batch = map(int, sys.argv[1:])
search, after = measured(lambda: plan(model, (), batch, gpu="h100", gpus=gpus, global_batch=global_batch))
print(search / step, (after - before) / 1e6)
"""


MORE_FITS = pytest.mark.xfail(reason="more plans and micro-batches fit, and each is tried", strict=False)


@pytest.mark.parametrize(
    ("gpus", "global_batch"), [(64, 512), (16_384, 2048), pytest.param(16_384, 131_072, marks=MORE_FITS)]
)
def test_planning_llama_70b(gpus, global_batch, show, pytestconfig):
    line = [sys.executable, "-c", SEARCH, str(gpus), str(global_batch)]
    done = subprocess.run(line, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ratio, megabytes = map(float, done.stdout.split())
    show(f"{gpus:,} GPUs, a global batch of {global_batch:,}: {ratio:.0f} analyses, and {megabytes:.0f} MB")
    assert ratio <= 50 and megabytes < 500
