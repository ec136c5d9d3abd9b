"""Finds the cheapest deployment that meets an SLO, with the steps of tune, verify and size."""
