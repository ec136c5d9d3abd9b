"""Reads requests from users' files. `rows` finds the records, and `formats` interprets them."""
