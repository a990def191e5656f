"""Running a decoder: providers, cache, capture."""
