"""`inspect --text`: what NGM sees inside a model."""
