"""What stands beside the main flow: the doctor, speed benchmarks, analyses and export."""
