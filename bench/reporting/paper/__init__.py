"""`bench.paper`: a paper's tables, figures, settings paragraph and supplement."""
