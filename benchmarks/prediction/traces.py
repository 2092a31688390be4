"""The traced pass of each run, kept on disk: tracing them all takes far longer than a fit."""

import hashlib
import pickle
import warnings

from analyzer.estimator import job_for
from analyzer.predict.catalog import GPUS
from analyzer.trace.dispatch.tracer import trace_memory


def lifetimes_of(run, cache):
    """The run's kernels. If the installed library cannot build or run the model, the error's text in their place."""
    gpu = GPUS[run.gpu]
    key = repr((run.workload, gpu.capability >= (8, 0)))  # nothing else of these GPUs decides a kernel
    path = cache / f"{run.workload.name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.pickle"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(_trace(run.workload, gpu)))
    return pickle.loads(path.read_bytes())


def _trace(workload, gpu):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return trace_memory(job_for(**workload.arguments(), training=workload.training, gpu=gpu)).lifetimes
        except Exception as error:
            return f"{type(error).__name__}: {error}"
