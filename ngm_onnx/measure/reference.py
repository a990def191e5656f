"""NGM in plain PyTorch: what a transformed model is checked against. It shares no code with the subgraphs.

With `e[t]` the embedding of token `t` and `h[t]` the output of a chosen decoder layer:

    g_n[t] = (e[t-n+1] + ... + e[t]) / n
    h'[t]  = h[t] + scale * sum over n of gate(cos(h[t], g_n[t])) * g_n[t]

Everything here takes one sequence, with no padding and no cache, so there is nothing else to get wrong.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ngm_onnx.errors import NgmError, refusing

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "signed": lambda cosine: cosine,
    "none": torch.ones_like,
}


def ngram_vectors(e: Tensor, n: int) -> Tensor:
    """`g_n` for embeddings `e` of shape [tokens, width]. Rows before the first token count as zero."""
    return torch.stack([e[max(0, t - n + 1) : t + 1].sum(dim=0) / n for t in range(len(e))])


def injected_term(h: Tensor, e: Tensor, ngrams: Collection[int], scale: float, gate: str = "relu") -> Tensor:
    """`h' - h`, computed in double precision. The cosine of a zero vector is 0."""
    h, e = h.double(), e.double()
    term = torch.zeros_like(h)
    for n in ngrams:
        g = ngram_vectors(e, n)
        lengths = h.norm(dim=-1) * g.norm(dim=-1)
        cosine = torch.where(lengths > 0, (h * g).sum(dim=-1) / lengths, 0.0)
        term += GATES[gate](cosine)[:, None] * g
    return scale * term


@dataclass(frozen=True)
class Result:
    logits: Tensor  # [tokens, vocabulary]
    hidden_states: list[Tensor]
    """Each layer's output [tokens, width], memory included; empty unless asked for."""


def load(source: str | Path) -> nn.Module:
    """A model that writes text, from a Hub id or a folder, in fp32. Its own code is never run."""
    with refusing(f"cannot load the PyTorch model {source}", (OSError, ValueError)):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kinds = {
            transformers.AutoModelForSeq2SeqLM: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            transformers.AutoModelForSpeechSeq2Seq: transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        }
        if not config.is_encoder_decoder:
            kinds = {transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING}
        fitting = (auto for auto, configs in kinds.items() if type(config) in configs)
        auto = next(fitting, transformers.AutoModelForImageTextToText)
        # Eager attention is the one implementation that leaves out no part of a model, such as soft caps.
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        return auto.from_pretrained(source, **options).eval()


def embedding(model: nn.Module) -> nn.Module:
    """Of the tokens that the decoder reads."""
    return (_decoder(model) if model.config.is_encoder_decoder else model).get_input_embeddings()


def decoder_layers(model: nn.Module) -> nn.ModuleList:
    """The layers of the text decoder: the list that lies beside the embedding, of the length stated."""
    lists = [child for child in _decoder(model).children() if isinstance(child, nn.ModuleList)]
    if len(lists) > 1:
        lists = [some for some in lists if len(some) == model.config.get_text_config().num_hidden_layers]
    if len(lists) != 1:
        raise NgmError(f"cannot tell which modules of {type(model).__name__} are its decoder layers")
    return lists[0]


@torch.no_grad()
def run(
    model: nn.Module,
    inputs: Sequence[int] | Any,
    *,
    layers: Collection[int] = (),
    ngrams: Collection[int] = (2, 3),
    scale: float = 0.1,
    gate: str = "relu",
    table: Any = None,
    encoded: Any = None,
    hidden_states: bool = False,
) -> Result:
    """Run `model` with NGM after each of `layers`; with no layers, this is the base model.

    `inputs` is token ids [tokens] or embeddings [tokens, width], as a list, an array or a tensor.
    `table` stands in for the embedding matrix, in the model's lookup and in the memory but not in a tied
    head: give the dequantised table of a quantised file. An encoder-decoder needs `encoded`: its encoder's
    output, as [1, positions, width].
    """
    weight = embedding(model).weight
    table = weight if table is None else torch.as_tensor(table).to(weight)
    given = torch.as_tensor(inputs).to(weight.device)
    if given.is_floating_point():
        e = given.to(weight.dtype)
        arguments = {"inputs_embeds": e[None]}
    else:
        e = table[given.long()]
        arguments = {"input_ids": given.long()[None]}
    states: list[Tensor] = []

    def after_layer(index: int, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        h = output if isinstance(output, Tensor) else output[0]
        if index in layers:
            h = h + injected_term(h[0], e, ngrams, scale, gate).to(h.dtype)
        if hidden_states:
            states.append(h[0].clone())
        return h if isinstance(output, Tensor) else (h, *output[1:])

    stack = decoder_layers(model)
    if outside := sorted(set(layers) - set(range(len(stack)))):
        raise NgmError(f"the PyTorch model has {len(stack)} layers, so it has no layer {outside[0]}")
    with ExitStack() as hooks:
        for index, layer in enumerate(stack):
            hooks.enter_context(layer.register_forward_hook(partial(after_layer, index)))
        swapped = {f"{_embedding_name(model)}.weight": table}
        arguments |= {"attention_mask": torch.ones(1, len(e), dtype=torch.long).to(e.device)}
        if encoded is not None:
            heard = transformers.modeling_outputs.BaseModelOutput(torch.as_tensor(encoded).to(weight))
            swapped, arguments = {}, {"decoder_input_ids": arguments["input_ids"], "encoder_outputs": heard}
        arguments["use_cache"] = False
        output = torch.func.functional_call(model, swapped, kwargs=arguments, tie_weights=False)
    return Result(output.logits[0], states)


def _decoder(model: nn.Module) -> nn.Module:
    if not model.config.is_encoder_decoder:
        return model.get_submodule(_embedding_name(model).rpartition(".")[0])
    decoder = model.get_decoder()
    return decoder.get_decoder() if decoder.can_generate() else decoder  # TrOCR's has a head of its own


def _embedding_name(model: nn.Module) -> str:
    table = embedding(model)
    return next(name for name, module in model.named_modules() if module is table)
