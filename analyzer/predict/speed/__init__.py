"""The time of a kernel on a GPU, in two steps.

A small function for each family of kernels says what the kernel asks of the chip: FLOPs padded to tiles and waves,
bytes, and elements and rows to step through. That is a ``Demand``, and follows from shapes, strides and the datasheet.
``rates.py`` turns it into seconds, with the efficiencies in ``fitted.py``.
"""
