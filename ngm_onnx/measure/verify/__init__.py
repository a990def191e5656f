"""`verify`: whether a transformed model computes what its record says, in each runtime."""
