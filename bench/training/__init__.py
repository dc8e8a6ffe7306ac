"""The one training loop, and the resumable session around it."""
