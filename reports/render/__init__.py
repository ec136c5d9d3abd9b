"""Renderers, which write a document or a run in one output format each."""
