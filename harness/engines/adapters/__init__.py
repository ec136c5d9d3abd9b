"""Holds a module for each kind of engine. `NAME.py` defines the `Adapter` called `Name`."""
