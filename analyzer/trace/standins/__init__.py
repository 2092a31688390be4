"""Run a model without arithmetic, on tensors that have a layout and no memory."""
