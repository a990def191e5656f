"""The mathematics, in onnxscript.

Names carry shapes: B rows, S new positions, T all positions, W window, E width, H heads, D head size.

All of it must stay on the device in CUDA, WebGPU and DirectML, or a captured graph no longer loads. So:
- Numbers are fp32 or int32. Only floats are sliced, or gathered by element. No `Mod`, no `GatherND`.
- A size from `Shape` may shape or slice a tensor, but never enters arithmetic: it lies on the host.
- No product of matrices forms an integer, since a GPU may round its factors to 11 bits.
"""

import numpy as np

ZERO = np.array(0, np.int32)
"""A literal in a script would be int64."""
