"""Computes a cell's figures from its raw records, and checks them against an SLO."""
