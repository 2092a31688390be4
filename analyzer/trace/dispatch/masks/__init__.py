"""Which pairs the masks of attention rule out, for ``effective_macs``. Nothing here changes the pass."""
