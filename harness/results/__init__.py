"""Defines what results.json holds, as plain data that needs nothing else from the harness."""
