"""Carries out a plan: starts the engines, measures cells and writes the run folder."""
