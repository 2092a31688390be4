"""A model or a pipeline of diffusers, from its configs alone."""
