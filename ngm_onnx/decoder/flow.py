"""Small questions about dataflow."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

COPIES = frozenset({"Cast", "CastLike", "Identity"})
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})


def required_inputs(graph: ir.Graph) -> dict[str, ir.Value]:
    """By name, those that have no initializer to fall back on."""
    return {str(value.name): value for value in graph.inputs if not value.is_initializer()}


def data_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """The values whose contents, and not just shapes or types, a node reads. Its subgraphs count."""
    if node.op_type in ("Shape", "Size"):
        return
    yield from filter(None, node.inputs[:1] if node.op_type == "CastLike" else node.inputs)
    if node.op_type in ("If", "Loop", "Scan"):
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                for inner in attribute.as_graph():
                    yield from data_inputs(inner)


def downstream(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources and all that the sorted `nodes` compute from their contents."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(data_inputs(node)):
            reached.update(node.outputs)
    return reached


def upstream(value: ir.Value, within: Collection[ir.Value] | None = None) -> set[ir.Value]:
    """The value and all whose contents it is computed from, looking only `within` if that is given."""
    reached, pending = {value}, [value]
    while pending:
        if producer := pending.pop().producer():
            new = {v for v in data_inputs(producer) if v not in reached and (within is None or v in within)}
            reached |= new
            pending += new
    return reached


def behind(values: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda _: False) -> set[ir.Value]:
    """The values and all that they need, if only for a shape. It looks no further than one to `stop` at."""
    pending = list(values)
    reached = set(pending)
    while pending:
        if not stop(value := pending.pop()) and (producer := value.producer()):
            new = set(filter(None, producer.inputs)) - reached
            reached |= new
            pending += new
    return reached


def copy(node: ir.Node, inputs: Iterable[ir.Value | None]) -> ir.Node:
    """The same operator on other inputs."""
    return ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs))


def operators(values: Iterable[ir.Value]) -> set[str]:
    """The types of the nodes that make these values."""
    return {producer.op_type for value in values if (producer := value.producer())}


def origin(value: ir.Value, through: Collection[str] = COPIES) -> ir.Value:
    """Walk back over operators that only hand their first input on."""
    while (producer := value.producer()) and producer.op_type in through:
        value = operand(producer, 0)
    return value


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = optional_operand(node, index)
    if value is None:
        raise ValueError(f"{node.op_type} node {node.name!r} lacks input {index}")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def dtype_of(value: ir.Value) -> ir.DataType:
    """The type of a value on a path that changes type only by casts. Exporters often leave it unstated."""
    while value.dtype is None and (producer := value.producer()):
        if producer.op_type == "Cast":
            return ir.DataType(producer.attributes["to"].as_int())
        if producer.op_type == "Constant":
            return producer.attributes["value"].as_tensor().dtype
        value = operand(producer, _TYPED_LIKE.get(producer.op_type, 0))
    if value.dtype is None:
        raise ValueError(f"value {value.name!r} has no type")
    return value.dtype


_TYPED_LIKE = {
    "CastLike": 1,
    "DequantizeLinear": 1,
    "EmbedLayerNormalization": 2,
    "GatherBlockQuantized": 2,
    "Where": 1,
}


def shape_of(value: ir.Value) -> ir.Shape | None:
    """As the graph states it, or as the tensor in a Constant node has it."""
    if value.shape is None and (node := value.producer()) and node.op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else ir.Shape(tensor.shape.numpy())
    return value.shape


def static_dim(value: ir.Value, axis: int) -> int | None:
    dim = shape[axis] if (shape := shape_of(value)) is not None and len(shape) else None
    return dim if isinstance(dim, int) else None


def rank_of(value: ir.Value) -> int | None:
    return None if (shape := shape_of(value)) is None else len(shape)
