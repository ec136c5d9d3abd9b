"""Reads a plan from its file and the flags, and turns it into a schedule of cells to measure."""
