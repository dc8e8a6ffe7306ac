"""The user's own Python files: methods, models and attacks."""
