"""Sampling with continuous batching and a paged KV cache. engine.py is the entry point."""
