"""What every method builds on: the contract, the registry, the objectives and the threat model."""
