"""Samples the GPU, the engine's processes and the server's metrics while the load runs."""
