"""The attacks. The table ATTACKS in dispatch.py maps their names to their code."""
