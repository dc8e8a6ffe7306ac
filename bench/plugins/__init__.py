"""Loading and hashing users' code, and the registry of methods."""
