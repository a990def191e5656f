"""The suffix-array index of a corpus: read, build, query, sample."""
