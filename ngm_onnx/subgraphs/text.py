"""The recent text, as a corpus or a list of terms is matched against it: ids in fp32, the newest first."""

from onnxscript import BOOL, FLOAT, INT32, script
from onnxscript import opset18 as op

from ngm_onnx.corpus.tree import UNSEEN

_UNSEEN = float(UNSEEN)


@script()
def recent(ids_BSW: INT32, seen_BSW: BOOL) -> FLOAT:
    return op.Where(seen_BSW, op.Cast(ids_BSW, to=FLOAT.dtype), _UNSEEN)


@script()
def without_marks(ids_BSW: INT32, seen_BSW: BOOL, is_text_V: FLOAT) -> FLOAT:
    """The text closes up. All that is not text goes, as UNSEEN, to entry -1, which is then spare."""
    is_text_BSW = op.Where(seen_BSW, op.Gather(is_text_V, ids_BSW), 0.0)
    place_BSW = op.Cast(op.CumSum(is_text_BSW, 2) * is_text_BSW - 1.0, to=INT32.dtype)
    text_BSW = op.Where(is_text_BSW > 0.0, op.Cast(ids_BSW, to=FLOAT.dtype), _UNSEEN)
    return op.ScatterElements(op.Min(text_BSW, _UNSEEN), place_BSW, text_BSW, axis=2)
