"""Tell ids from `inputs_embeds`, for the memories that match text."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.passes.builder import Builder
from ngm_onnx.subgraphs import rows

_OUT_OF_REACH = 1e30


class TokenRows(NamedTuple):
    """How the graph that embeds ids starts each row."""

    rows: np.ndarray
    """[id, column]"""
    is_text: np.ndarray
    """Only these ids are told. All else, such as an image, becomes the first of the others."""


def recover_ids(build: Builder, embeddings: ir.Value, known: TokenRows) -> ir.Value:
    columns = build.op("Slice", embeddings, [0], [known.rows.shape[1]], [2])
    half_squares = np.where(known.is_text, np.square(known.rows).sum(1) / 2, _OUT_OF_REACH)
    tables = {"rows": np.ascontiguousarray(known.rows.T), "half_squares": half_squares}
    stored = (build.exact_table(name, array.astype(np.float32)) for name, array in tables.items())
    in_fp32 = build.cast(columns, flow.dtype_of(embeddings), ir.DataType.FLOAT)
    return build.call(rows.nearest_row, in_fp32, *stored, int(known.is_text.argmin()))
