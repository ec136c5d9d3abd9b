"""Checks that an engine's answers are right under load, with probes that hold a random code."""
