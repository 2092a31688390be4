"""A run on many GPUs that others have timed, and its traced pass, which is kept on disk."""

import functools
import hashlib
import pickle
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from analyzer.api import split_handles
from analyzer.estimator import job_for
from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import Parallel
from analyzer.predict.training import Training
from analyzer.spreading import one_rank_of, traced_replica
from analyzer.trace import no_collection

_cost_of = functools.cache(split_handles(None)[0].cost)


class Measured(NamedTuple):
    workload: Any  # has name, compiled, arguments() and tensor_plan()
    gpu: Gpu
    training: Training
    parallel: Parallel
    tokens_per_second: float  # of the whole job
    memory_gib: float | None = None

    def arguments(self):
        """For ``estimate``."""
        parallel = replace(self.parallel, tensor_plan=self.workload.tensor_plan() if self.parallel.tensor > 1 else None)
        options = {"gpu": self.gpu, "training": self.training, "compiled": self.workload.compiled, "parallel": parallel}
        return self.workload.arguments() | options

    @property
    def trace_key(self):
        """What decides the pass. The GPUs here all choose the same kernels."""
        return repr((self.workload, self.training.checkpoint, self.parallel.tensor))


def replica_of(run, cache):
    """As ``plan`` traces it."""
    path = cache / f"{run.workload.name}-{hashlib.sha256(run.trace_key.encode()).hexdigest()[:12]}.pickle"
    with no_collection:
        if not path.exists():
            cache.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(replace(_trace(run), cost_of=None)))
        return replace(pickle.loads(path.read_bytes()), gpu=run.gpu, cost_of=_cost_of)


def _trace(run):
    arguments = run.arguments()
    parallel, compiled = arguments.pop("parallel"), arguments.pop("compiled")
    with warnings.catch_warnings(), one_rank_of(job_for(**arguments), parallel) as job:
        warnings.simplefilter("ignore")
        return traced_replica(job, run.gpu, compiled)[0]
