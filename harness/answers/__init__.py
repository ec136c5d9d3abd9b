"""Decides whether an engine's answers are right, as pure functions of what it replied."""
