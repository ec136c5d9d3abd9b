"""Finds the highest request rate at which an engine meets an SLO."""
