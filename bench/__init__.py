"""The harness. Its public Python API is `bench.api`; everything else here is private."""
