"""Sequences in the KV cache, and their way to and from pages."""
