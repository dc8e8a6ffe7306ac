"""The checks of `bench.doctor`: whether a grid will run rightly on this machine, and how fast."""
