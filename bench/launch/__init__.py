"""The job function, and the launchers that call it."""
