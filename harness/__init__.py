"""Measures engines: plans a run, sends the load, and analyses what it records."""

from pathlib import Path

__version__ = "0.1.0"
CHECKOUT = Path(__file__).absolute().parents[1]  # Or site-packages, if a wheel was installed.
