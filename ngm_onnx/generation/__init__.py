"""`generate`: the loop, sampling and drafting."""
