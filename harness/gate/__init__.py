"""Decides whether a candidate is slower than a baseline."""
