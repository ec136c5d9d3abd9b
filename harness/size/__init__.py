"""Calibrates a simulator to a server, predicts other loads, and counts the replicas needed."""
