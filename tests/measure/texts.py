"""Texts whose source is known: sampled from a tiny model, and written so that they tokenize back exactly."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers, processors

import ngm_onnx
from tests import zoo
from tests.zoo.architectures import BOS, VOCABULARY


def with_word_tokens(folder, arch="llama", form="optimum", start_token=False):
    """A copy of a model whose token 7 is the word `w7`."""
    graph = zoo.copy(arch, form, folder)
    tokenizer = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if start_token:
        tokenizer.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return graph


def words(ids):
    return " ".join(f"w{id_}" for id_ in ids)


def write(path, documents):
    path.write_text("".join(json.dumps({"text": words(ids)}) + "\n" for ids in documents))
    return path


def sampled(model, documents=48, length=100):
    """No model can predict these better than the one that made them."""
    prompts = [[3 + number] for number in range(documents)]
    results = ngm_onnx.Generator(model).generate_batch(
        prompts, max_new_tokens=length, temperature=1.0, seed=0, stop_ids=()
    )
    return [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
