"""Loading methods, hashing their code and building them."""
