"""The shared vocabulary: settings, records and columns. Nothing here imports torch."""
