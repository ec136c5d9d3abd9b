"""Profiles an engine under load, reads the trace, and classifies its kernels."""
