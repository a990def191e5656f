"""The float model that a quantised file stands for, so that parity with it can be as tight as in fp32."""

import numpy as np
import onnx_ir as ir
import torch


def dequantise(model, path):
    """Give the PyTorch `model` the rounded weights of the graph at `path`.

    Exporters fuse, transpose and rename matrices, so each row takes the value of the nearest rounded row.
    """
    rows = [matrix for node in ir.load(path).graph if (matrix := _matrix(node)) is not None]
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            lookup = isinstance(module, torch.nn.Embedding)
            weight = module.weight.detach()
            pool = [m for m, gathered in rows if m.shape[1] == weight.shape[1] and gathered == lookup]
            if pool:
                pool = torch.tensor(np.concatenate(pool), dtype=torch.float32)
                distance, nearest = torch.cdist(weight, pool).min(dim=1)
                assert (distance < 0.25 * weight.norm(dim=1)).all()
                module.weight = torch.nn.Parameter(pool[nearest])
    return model


def stop_rounding_activations(path):
    """Rewrite a graph so that its quantised products take their other operand in float, as PyTorch does."""
    model = ir.load(path)
    for node in list(model.graph):
        if node.op_type == "MatMulNBits":
            node.attributes.pop("accuracy_level", None)
        elif node.op_type == "DynamicQuantizeLinear":
            one = ir.node("Constant", [], {"value_float": 1.0})
            model.graph.insert_before(node, one)
            node.outputs[0].replace_all_uses_with(node.inputs[0])
            node.outputs[1].replace_all_uses_with(one.outputs[0])
        elif node.op_type == "MatMulInteger":
            left, right = node.inputs[:2]
            if node.inputs[3].is_initializer():
                weight = ir.tensor(_array(right) - _array(node.inputs[3]))
                model.graph.register_initializer(right := ir.val(f"{node.name}/weight", const_value=weight))
            model.graph.insert_before(node, product := ir.node("MatMul", [left, right]))
            node.outputs[0].replace_all_uses_with(product.outputs[0])
            model.graph.remove(node, safe=True)
    ir.save(model, path)


def _array(value):
    if transpose := value.producer():  # a tied head
        return _array(transpose.inputs[0]).T
    return value.const_value.numpy().astype(np.float32)


def _matrix(node):
    """The rows that a node multiplies by or looks up, and whether it looks them up."""
    if node.op_type == "MatMulNBits":
        return _from_nibbles(node.inputs[1], node.inputs[2]), False
    if node.op_type == "GatherBlockQuantized":
        return _from_nibbles(node.inputs[0].producer().inputs[0], node.inputs[2]), True
    if node.op_type == "MatMulInteger" and (zero := node.inputs[3]).is_initializer():
        scale = node.graph.initializers[zero.name.replace("zero_point", "scale")]
        return ((_array(node.inputs[1]) - _array(zero)) * _array(scale)).T, False
    if node.op_type == "DequantizeLinear" and node.inputs[0].producer().op_type == "Gather":
        table = node.inputs[0].producer().inputs[0]
        return (_array(table) - _array(node.inputs[2])) * _array(node.inputs[1]), True
    return None


def _from_nibbles(packed, scales):
    blocks = packed.const_value.numpy()  # [rows, blocks, bytes], low nibble first, 8 standing for zero
    levels = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*blocks.shape[:2], -1) - 8.0
    return (levels * _array(scales).reshape(*blocks.shape[:2], 1)).reshape(len(blocks), -1)
