"""Checks a running server within a budget: how fast it is, and which setting holds it back."""
