"""Choosing a launcher, and the local one."""
