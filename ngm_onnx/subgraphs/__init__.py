"""The mathematics, in onnxscript. Names carry shapes: B rows, S new tokens, T all tokens, W window, E width."""
