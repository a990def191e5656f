"""onnx_ir passes that splice a subgraph in at the places found."""
