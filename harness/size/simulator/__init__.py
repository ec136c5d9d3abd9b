"""Simulates replicas of a server under load, with no clock."""
