"""`bench.analyze`: the studies of the QUB and TRADES papers."""
