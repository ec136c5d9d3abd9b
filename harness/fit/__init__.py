"""Estimates what fits on a card and how fast it could run, from a model's config alone."""
