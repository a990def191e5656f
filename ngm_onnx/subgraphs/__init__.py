"""The mathematics, in onnxscript.

Names carry shapes: B rows, S new positions, T all positions, W window, E width, H heads, D head size.
"""
