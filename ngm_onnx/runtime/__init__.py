"""Running a decoder: providers, cache, sampling, drafting."""
