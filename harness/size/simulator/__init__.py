"""Simulates replicas of a server under a load, event by event."""
