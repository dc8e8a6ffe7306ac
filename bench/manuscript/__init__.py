"""From records to the tables, figures, settings and supplement of a paper."""
