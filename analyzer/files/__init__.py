"""Results on disk: safe writing, and the versioned JSON formats. Nothing here imports torch."""
