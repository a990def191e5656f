"""Add nodes to a graph: single operators, or the body of an onnxscript function, at the graph's opset."""

import re
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import PREFIX
from ngm_onnx.errors import NgmError

if TYPE_CHECKING:
    import onnxscript

MIN_OPSET = 13

Operand = Any
"""A value of the graph, None for an input left out, or a constant: a NumPy array, an int, a float, a list."""

_AXES_BECAME_AN_INPUT = 18
_NUMBERS = PREFIX + "numbers"


class Builder:
    """Appends to one graph of a model. Every name starts with PREFIX and is unique in the model."""

    def __init__(self, model: ir.Model, graph: ir.Graph) -> None:
        self.model, self.graph = model, graph
        self.opset = model.opset_imports[""]
        if self.opset < MIN_OPSET:
            raise NgmError(f"the model has opset {self.opset}; export it again at {MIN_OPSET} or later")
        if _NUMBERS not in model.meta:
            model.meta[_NUMBERS] = count(_first_free_number(model))
        self._numbers = model.meta[_NUMBERS]

    def name(self, label: str, prefix: str = PREFIX) -> str:
        return f"{prefix}{label}/{next(self._numbers)}"

    def add(self, *nodes: ir.Node, label: str = "") -> ir.Value:
        """Append ready-made nodes, and return the first output of the last."""
        for node in nodes:
            node.name = self.name(label + node.op_type)
            for index, output in enumerate(node.outputs):
                output.name = f"{node.name}:{index}"
            self.graph.append(node)
        return nodes[-1].outputs[0]

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        self._schema(op_type)
        return self.add(ir.node(op_type, [self.value(x) for x in inputs], attributes))

    def value(self, operand: Operand) -> Any:
        """A constant as a value of the graph. Python ints become int64, and floats fp32."""
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        return self.op("Constant", value=ir.tensor(array))

    def table(self, label: str, array: np.ndarray) -> ir.Value:
        """A large constant. The branches of a merged model share it, by its label."""
        initializers, name = self.model.graph.initializers, PREFIX + label
        if name not in initializers:
            self.model.graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
        return initializers[name]

    def exact_table(self, label: str, array: np.ndarray) -> ir.Value:
        """Behind an Identity, which a runtime drops, and which keeps quantisers from rounding it."""
        return self.op("Identity", self.table(label, array))

    def cast(self, value: ir.Value, source: ir.DataType | None, target: ir.DataType) -> ir.Value:
        return value if source == target else self.op("Cast", value, to=target)

    def call(self, script: "onnxscript.OnnxFunction", *inputs: Operand) -> Any:
        """Inline a script that has no attributes, branches or loops. Returns its one output, or a tuple.

        Its literals keep their own type (int64 or fp32), since CastLike is newer than some models.
        """
        function = ir.serde.deserialize_function(script.to_function_proto())
        if len(inputs) != len(function.inputs):
            raise NgmError(f"{script.name} takes {len(function.inputs)} inputs, not {len(inputs)}")
        values = dict(zip(function.inputs, map(self.value, inputs), strict=True))
        for node in function:
            operands = [None if value is None else values[value] for value in node.inputs]
            if node.op_type in ("CastLike", "Identity"):
                values[node.outputs[0]] = operands[0]
                continue
            copy = self._at_our_opset(node, operands)
            self.add(copy, label=f"{script.name}/")
            values.update(zip(node.outputs, copy.outputs, strict=True))
        outputs = tuple(values[value] for value in function.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _schema(self, op_type: str) -> onnx.defs.OpSchema:
        try:
            return onnx.defs.get_schema(op_type, self.opset)
        except onnx.defs.SchemaError as error:
            raise NgmError(f"there is no operator {op_type} at the model's opset {self.opset}") from error

    def _at_our_opset(self, node: ir.Node, operands: list[ir.Value | None]) -> ir.Node:
        attributes = dict(node.attributes)
        if node.domain or any(a.is_ref() or a.type == ir.AttributeType.GRAPH for a in attributes.values()):
            raise NgmError(f"a script may use only plain, standard operators, and {node.op_type} is not one")
        reduces = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
        if reduces and self.opset < _AXES_BECAME_AN_INPUT:
            attributes.pop("noop_with_empty_axes", None)
            if flow.optional_operand(node, 1) and (axes := operands.pop()):
                constant = ir.convenience.get_const_tensor(axes)
                assert constant is not None, "the axes of a reduction must be a constant"
                attributes["axes"] = ir.AttrInt64s("axes", constant.numpy().tolist())
        schema = self._schema(node.op_type)
        for name in attributes.keys() - schema.attributes.keys():
            # onnxscript spells out defaults, among them those of attributes that came later.
            newer = onnx.defs.get_schema(node.op_type).attributes[name].default_value
            if attributes.pop(name).value != ir.serde.deserialize_attribute(newer).value:
                raise NgmError(f"{node.op_type} has no attribute {name} at the model's opset {self.opset}")
        return ir.Node("", node.op_type, operands, list(attributes.values()), num_outputs=len(node.outputs))


def _first_free_number(model: ir.Model) -> int:
    """A model that was loaded with its memory has used some."""
    names = (str(node.name) for node in model.graph.all_nodes())
    numbers = (re.search(r"\d+$", name) for name in names if name.startswith(PREFIX))
    return max((int(number[0]) + 1 for number in numbers if number), default=0)
