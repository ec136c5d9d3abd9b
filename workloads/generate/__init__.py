"""Generates workloads: presets, mixes of request classes, and their prompts and images."""
