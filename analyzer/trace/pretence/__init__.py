"""Have a model run as on CUDA, on any build of torch and with no GPU. docs/architecture.md explains the parts."""
