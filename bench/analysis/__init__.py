"""The analyses of the QUB and TRADES papers."""
