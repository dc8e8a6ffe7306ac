"""Checkpoints that were trained elsewhere: loading them, and doubting how they were read."""
