"""Reads, writes and quantises GGUF files for the engines built on llama.cpp."""
