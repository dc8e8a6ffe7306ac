"""Replaying whole updates as CUDA graphs, where that provably changes nothing."""
