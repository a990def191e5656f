"""A pass of your own: python passes/echo.py MODEL OUTPUT

After one layer, it adds to the stream the embedding of the token before the current one:

    h'[t] = h[t] + scale * e[t-1]
"""

import sys

from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op

import ngm_onnx


@script()
def previous_embedding(e: FLOAT, seen: BOOL, scale: FLOAT, shape: INT64) -> FLOAT:
    # e is [batch, position, window, width], newest first. seen is false before the first token.
    previous = op.Gather(e, 1, axis=2)
    exists = op.Gather(seen, [1], axis=2)
    return op.Reshape(op.Where(exists, scale * previous, 0.0), shape)


class Echo(ngm_onnx.SplicePass):
    def __init__(self, layer: int, scale: float) -> None:
        self.layer, self.scale = layer, scale

    def splice(self, into: ngm_onnx.Splice) -> None:
        # The window follows the cache and skips padding, in every host.
        e, seen = into.recent_embeddings(2)
        # A term has the shape of h: [batch * position, 1, width]. This one does not depend on h.
        term = into.call(previous_embedding, e, seen, self.scale, [-1, 1, into.hidden_size])
        into.add_to_stream(self.layer, lambda h: term)


if __name__ == "__main__":
    model, output = sys.argv[1:]
    print(ngm_onnx.transform(model, output, ngm=False, passes=[Echo(layer=1, scale=0.5)]).model)
