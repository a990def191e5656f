"""The reference is the yardstick of every parity test, so it is checked against numbers worked on paper."""

import pytest
import torch

from ngm_onnx import NgmError
from ngm_onnx.measure import reference

IDS = [5, 300, 17, 5, 42]


def test_the_divisor_stays_n_at_the_start():
    e = torch.tensor([[3.0], [6.0], [9.0], [30.0]])
    assert reference.ngram_vectors(e, 3).tolist() == [[1], [3], [6], [15]]


@pytest.mark.parametrize(
    ("gate", "gates"), [("relu", [0.6, 0, 0]), ("signed", [0.6, -0.8, 0]), ("none", [1] * 3)]
)
def test_gates(gate, gates):
    e = torch.tensor([[3.0, 4.0]] * 3)
    h = torch.tensor([[7.0, 0.0], [0.0, -2.0], [0.0, 0.0]])
    expected = 10 * torch.tensor(gates)[:, None] * e
    torch.testing.assert_close(reference.injected_term(h, e, [1], 10, gate).float(), expected)


def test_only_the_chosen_layer_gets_the_term_and_the_model_is_left_as_it_was(zoo):
    model = reference.load(zoo.checkpoint("gemma3"))  # its embedding module scales what it looks up
    base = reference.run(model, IDS, hidden_states=True)
    changed = reference.run(model, IDS, layers=[2], scale=5, hidden_states=True)
    e = model.get_input_embeddings().weight[IDS].detach()
    term = reference.injected_term(base.hidden_states[2], e, [2, 3], 5).float()
    assert torch.equal(changed.hidden_states[1], base.hidden_states[1])
    torch.testing.assert_close(changed.hidden_states[2], base.hidden_states[2] + term)
    torch.testing.assert_close(model(torch.tensor([IDS])).logits[0], base.logits)


def test_another_table_replaces_the_lookup_but_not_a_tied_head(zoo):
    model = reference.load(zoo.checkpoint("llama"))
    table = model.get_input_embeddings().weight.detach().flip(0)
    from_table = reference.run(model, IDS, layers=[1], scale=5, table=table)
    torch.testing.assert_close(
        from_table.logits, reference.run(model, table[IDS], layers=[1], scale=5).logits
    )


def test_refusals(zoo, tmp_path):
    with pytest.raises(NgmError, match="cannot load"):
        reference.load(tmp_path)
    with pytest.raises(NgmError, match="no layer 4"):
        reference.run(reference.load(zoo.checkpoint("llama")), IDS, layers=[4])
