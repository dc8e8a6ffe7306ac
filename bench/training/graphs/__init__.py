"""Replaying whole updates as CUDA graphs, once a trial has shown that the result is the same."""
