"""What is stored about a run, and where. Nothing here imports torch."""
