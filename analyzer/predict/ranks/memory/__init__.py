"""The memory of the rank that needs the most, under data and pipeline parallelism.

stages.py       the traced pass's storages, by stage
replicated.py   what a rank adds to them alone, under DDP and under ZeRO-1
sharded.py      and under FSDP
worst.py        the schedule of micro-batches, the choice of the rank, and its allocator
"""

from analyzer.predict.ranks.memory.worst import RankMemory

__all__ = ["RankMemory"]
