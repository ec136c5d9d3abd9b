"""Describes the hardware: the host's cores and memory, and its GPUs."""
