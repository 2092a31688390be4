"""Fit the constants to measured times: a robust loss on the logarithm of the time, and a pull towards the priors."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch

from analyzer.predict.catalog import GPUS, WITH_ECC_IN_GDDR
from analyzer.predict.speed.chip import chip_of
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.rates import Family, Rates, efficiency_of, expected_efficiency, limits, overlapped
from benchmarks.prediction import priors

_ECC = "memory with error correction in GDDR"
_CEILINGS_OF_A_FAMILY = {"arithmetic": 1, "memory": 1}
_SMALL_ERROR = 0.05  # below it the loss is quadratic, and above it linear, so that a wild row pulls no harder
_PULL = 5e-4  # of a prior, for a constant that is e times away from it
_FULL_WEIGHT_MS = 1.0
_ITERATIONS = 400
# Each source weighs this much, however many rows it has.
WEIGHTS = {
    "inference": 3,
    "compiled": 1.5,
    "training": 1,
    "bfloat16 products": 1,
    "float8 products": 0.1,
    "float4 products": 0.03,
    "float32 products": 0.6,
    "attention": 0.4,
    "decoding": 0.15,
    "layers": 0.4,
    "Liger's layers": 0.15,
    "convolutions": 0.1,
}


class Sample(NamedTuple):
    source: str  # a key of WEIGHTS
    gpu: str
    family: str  # of models; empty for a kernel
    demands: Counter
    ms: float


class Constants(NamedTuple):
    shared: dict
    families: dict  # the fields of a Family, by its name

    def gpu(self, name):
        """The built-in GPU as it would be with these constants."""
        return replace(GPUS[name], efficiency=_corrected(name, self.shared))


class Problem:
    """All samples as tensors: a row for each distinct demand on a GPU, and how often each sample has it."""

    def __init__(self, samples):
        self.samples, rows, cells = samples, {}, []
        for index, sample in enumerate(samples):
            cells += [(index, rows.setdefault((sample.gpu, d), len(rows)), n) for d, n in sample.demands.items()]
        self._sample, self._row, self._times = torch.tensor(cells).T.contiguous()
        self._units = list(dict.fromkeys((gpu, demand.dtype) for gpu, demand in rows))
        self._chips = {gpu: chip_of(GPUS[gpu]) for gpu, _ in self._units}
        units, families = ({key: at for at, key in enumerate(keys)} for keys in (self._units, priors.FAMILIES))
        self._unit = torch.tensor([units[gpu, demand.dtype] for gpu, demand in rows])
        self._family = torch.tensor([families[demand.family] for _, demand in rows])
        columns = zip(*(demand for _, demand in rows))
        self._demands = Demand(*(None if isinstance(column[0], str) else _tensor(column) for column in columns))
        self._log_ms = _tensor([sample.ms for sample in samples]).log()

    def fit(self, used):
        """``used`` says for each sample whether the fit sees it."""
        weights = _weights(self.samples, used)
        starts = [(None, *item) for item in priors.SHARED.items()]
        starts += [(family, *item) for family, fields in priors.FAMILIES.items() for item in fields.items()]
        moves = _tensor([0] * len(starts)).requires_grad_()  # each a logarithm of a factor
        optimizer = torch.optim.LBFGS(
            [moves], max_iter=_ITERATIONS, line_search_fn="strong_wolfe", tolerance_change=1e-8
        )

        def loss():
            errors = self._log_predicted(_constants(starts, moves.exp())) - self._log_ms
            total = weights @ (errors**2 + _SMALL_ERROR**2).sqrt() + _PULL * moves @ moves
            optimizer.zero_grad()
            total.backward()
            return total

        optimizer.step(loss)
        return _rounded(_constants(starts, moves.detach().exp()))

    def shares(self, constants):
        """For each sample, the share of its time in each family of kernels."""
        sums = torch.zeros(len(self.samples), len(priors.FAMILIES), dtype=torch.float64)
        sums.index_put_((self._sample, self._family[self._row]), self._ms_of_cells(constants), accumulate=True)
        return [dict(zip(priors.FAMILIES, row)) for row in (sums / sums.sum(1, keepdim=True)).tolist()]

    def _log_predicted(self, constants):
        return torch.zeros_like(self._log_ms).index_add(0, self._sample, self._ms_of_cells(constants)).log()

    def _ms_of_cells(self, constants):
        shared, rates = constants.shared, []
        chips = self._chips.items()
        shares = {gpu: expected_efficiency(GPUS[gpu], chip, shared) | _corrected(gpu, shared) for gpu, chip in chips}
        for gpu, dtype in self._units:
            chip, share = self._chips[gpu], shares[gpu]
            rates.append(
                (chip.peaks[dtype] * share[efficiency_of(dtype)], chip.bandwidth * share["memory"], chip.cycles)
            )
        families = [Family(**fields) for fields in constants.families.values()]
        family, rate = Family(*_columns(families, self._family)), Rates(*_columns(rates, self._unit))
        seconds = overlapped(tuple(part + 1e-15 for part in limits(self._demands, family, rate)), shared["overlap"])
        ms = 1e3 * seconds + 1e-3 * shared["microseconds to start a kernel"] * self._demands.launches
        return ms[self._row] * self._times


def _weights(samples, used):
    """Within a source a short kernel weighs less, as it does in a model's time."""
    sizes = [uses and min(1, sample.ms / _FULL_WEIGHT_MS) ** 0.5 for sample, uses in zip(samples, used)]
    sums = Counter()
    for sample, size in zip(samples, sizes):
        sums[sample.source] += size
    return _tensor(
        [size and WEIGHTS[sample.source] * size / sums[sample.source] for sample, size in zip(samples, sizes)]
    )


def _constants(starts, factors):
    found = Constants({}, {family: {} for family in priors.FAMILIES})
    for (family, name, start), factor in zip(starts, factors.unbind()):
        factor = 1 if family in priors.FIXED else factor
        ceiling = _CEILINGS_OF_A_FAMILY.get(name) if family else priors.CEILINGS.get(name)
        # A share's factor is on its odds, so that it stays below its ceiling.
        value = ceiling * start * factor / (ceiling - start + start * factor) if ceiling else start * factor
        (found.families[family] if family else found.shared)[name] = value
    return found


def _corrected(gpu, shared):
    return {"memory": shared[_ECC]} if gpu in WITH_ECC_IN_GDDR else {}


def _tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def _columns(records, index):
    return [torch.stack([_tensor(value) for value in column])[index] for column in zip(*records)]


def _rounded(value):
    if isinstance(value, Constants):
        return Constants(*map(_rounded, value))
    return {k: _rounded(v) for k, v in value.items()} if isinstance(value, dict) else float(f"{float(value):.3g}")
