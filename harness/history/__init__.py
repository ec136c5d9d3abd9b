"""Finds the changes in speed over a folder of stored runs."""
