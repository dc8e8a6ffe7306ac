"""Leaderboards, figures and papers, from records alone."""
