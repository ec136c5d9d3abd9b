"""Finds a model, writes synthetic ones, exports GGUF, and computes a model's speed ceilings."""
