"""Runs parts of a plan on the nodes of a Ray cluster."""
