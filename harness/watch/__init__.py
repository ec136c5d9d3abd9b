"""Watches running servers through their /metrics, and sends them no work."""
