"""The work that every launcher runs."""
