"""A stand-in for the flash_attn package, so that a model which imports it can be counted where it is not installed."""
