"""Chat templates and start tokens, against transformers."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from ngm_onnx import NgmError, build_index
from ngm_onnx.measure.windows import sample_windows
from ngm_onnx.text.chat import Chat

MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %} assistant{% endif %}"
WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", "a", "b"]


def save_tokenizer(folder, starts=False, **config):
    folder.mkdir(exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if starts:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | {"chat_template": TEMPLATE} | config))
    return folder


def test_a_null_token_renders_as_nothing(tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, bos_token=None))
    wanted = reference.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert Chat(tmp_path).render(MESSAGES) == wanted == " user a assistant b assistant"


@pytest.mark.parametrize("family", ["Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX", "GPT2", "PreTrained"])
@pytest.mark.parametrize(("starts", "bos", "eos"), [(False, True, False), (True, False, True)])
def test_add_bos_token_is_obeyed_where_transformers_does(tmp_path, family, starts, bos, eos):
    settings = {"tokenizer_class": f"{family}TokenizerFast", "add_bos_token": bos, "add_eos_token": eos}
    reference = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, starts, **settings))
    assert Chat(tmp_path).encode("a b", raw=True) == reference.encode("a b")


def test_windows_and_tasks_start_with_that_token_once(zoo, write, tmp_path):
    from ngm_onnx.measure.harness import OnnxLM
    from ngm_onnx.runtime.runner import Runner

    graph = zoo.copy("llama", "optimum", tmp_path / "model")
    for name in ("special_tokens_map.json", "chat_template.jinja"):
        graph.with_name(name).unlink(missing_ok=True)
    save_tokenizer(graph.parent, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    write({"texts/a.txt": "a b", "texts/b.jsonl": json.dumps({"messages": MESSAGES})})
    windows = sample_windows(graph, tmp_path / "texts", None, window=9, max_tokens=0).windows
    assert [ids.tolist() for ids in windows] == [[1, 5, 6], [1, 3, 5, 4, 6]]
    assert OnnxLM(Runner(graph)).tok_encode("a b") == [1, 5, 6]


def test_messages_are_indexed_through_the_template_also_of_a_hub_id(write, tmp_path, monkeypatch):
    import huggingface_hub

    remote, cache = save_tokenizer(tmp_path / "remote"), tmp_path / "cache"
    cache.mkdir()

    def download(repository, name):
        if not (remote / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        (cache / name).write_bytes((remote / name).read_bytes())
        return cache / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    write({"a.jsonl": json.dumps({"messages": MESSAGES})})
    for tokenizer in (remote, "someone/model"):
        index = build_index(tmp_path / "a.jsonl", tokenizer, tmp_path / "index", force=True)
        assert index.tokens()[1:-1].tolist() == [1, 3, 5, 4, 6]


def test_the_forms_of_a_conversation(read, tmp_path):
    folder = save_tokenizer(tmp_path / "model")
    parts = [{"type": "image_url", "image_url": {"url": "there"}}, {"type": "text", "text": "a"}]
    record = json.dumps({"prompt": [{"role": "user", "content": parts}], "completion": MESSAGES[1:]})
    assert read("a.jsonl", record, tokenizer=folder) == ["<s> user a assistant b"]
    assert read("a.jsonl", record, tokenizer=save_tokenizer(folder, chat_template=None)) == ["a\nb"]
    save_tokenizer(folder, chat_template="{{ raise_exception('roles must alternate') }}")
    with pytest.raises(NgmError, match="line 1: the chat template failed: roles must alternate"):
        read("a.jsonl", record, tokenizer=folder)
