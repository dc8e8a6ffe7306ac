"""Plumbing that knows nothing of benchmarks. Nothing here imports torch."""
