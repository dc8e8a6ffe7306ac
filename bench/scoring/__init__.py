"""Attacks, and the verdict on what they return."""
