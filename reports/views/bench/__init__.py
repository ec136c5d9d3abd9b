"""The sections of a benchmark report. A section with nothing to say returns no blocks."""
