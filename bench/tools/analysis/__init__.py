"""`bench.analyze`: what reviewers ask about a model, and the studies of the QUB and TRADES papers."""
