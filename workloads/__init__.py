"""Builds the requests to send, either generated from a preset or read from a user's file."""
