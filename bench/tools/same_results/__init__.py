"""Keeping stored runs across an edit of their method that changes no result."""
