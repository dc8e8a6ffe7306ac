"""Reading records into leaderboards, and writing their tables and figures."""
