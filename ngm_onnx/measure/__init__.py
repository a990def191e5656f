"""Whether a transformed model is right, what it costs and whether it helps."""
