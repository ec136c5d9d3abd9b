"""A stand-in for an LLM server, with known timing, injectable faults and a log of what it did."""
