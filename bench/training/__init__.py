"""The training loop (trainer.py), and the resumable stage around it (stage.py)."""
