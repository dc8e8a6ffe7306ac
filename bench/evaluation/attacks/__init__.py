"""The attacks. `dispatch` finds one by its name."""
