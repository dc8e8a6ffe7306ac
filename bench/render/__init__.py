"""Tables and figures in each output format."""
