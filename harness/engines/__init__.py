"""Starts a server or attaches to one, and checks it. `adapters` holds what differs by kind."""
