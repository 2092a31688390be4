import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback interface")
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="in this torch, FSDP2 cannot train on a CPU")
def test_one_rank_alone_counts_what_really_runs_and_the_job_trains_on(tmp_path):
    command = [sys.executable, "-m", "tests.trace.sharded.two_ranks", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert len(ranks[0]) == 5
    for way in ranks[0]:
        assert sorted(len(found[way]["reports"]) for found in ranks) == [0, 6], way
        for found in (found[way] for found in ranks):
            assert found["real"]["macs"] > 0 and found["real"]["bytes"], way
            assert found["reports"] == [found["real"]] * len(found["reports"]), way
            assert found["losses"] == found["undisturbed"], way
