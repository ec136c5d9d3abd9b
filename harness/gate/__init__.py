"""The gate: decides whether a candidate is slower than a baseline."""
