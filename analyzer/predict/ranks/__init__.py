"""A run on many GPUs, from one traced pass of one replica.

Tensor parallelism is in that pass already, as smaller operators and collectives. Data and pipeline parallelism change
no operator, only which of them a rank runs, what it holds meanwhile and what it sends. So they are worked out here, and
a plan for 16,384 GPUs costs no more than one for 8.
"""
