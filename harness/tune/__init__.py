"""Searches for an engine's best flags, and confirms the winner."""
