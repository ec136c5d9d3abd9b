"""Decides whether a cell's figures can be trusted, and what limited its speed."""
