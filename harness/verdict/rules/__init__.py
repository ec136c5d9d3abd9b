"""The verdict's rules. Each takes a cell's records and metrics, and gives a finding or None."""
