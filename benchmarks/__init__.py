"""Benchmarks and simulations that measure tokendyno itself."""
