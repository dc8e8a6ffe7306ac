"""Data sets, read into memory and checked."""
