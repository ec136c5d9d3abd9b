"""Measures engines: plans a run, sends the load, and analyses what it records."""

__version__ = "0.1.0"
