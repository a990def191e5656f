"""Tokenizers that were saved with no tokenizer.json."""

import re
import shlex
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from ngm_onnx.errors import NgmError, naming_extras, refusing
from ngm_onnx.folders import read_json

_OLDER_FILES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_CONVERT = (
    "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])"
)
_MARK = re.compile(r"</s>|<unk>|<pad>|>>\w+<<")  # the last names the language to translate into
_UNSCORED = -100.0  # for a piece of the other language alone


def missing_tokenizer(folder: Path) -> NgmError:
    if not any((folder / name).is_file() for name in _OLDER_FILES):
        return NgmError(f"there is no tokenizer.json in {folder}; copy the model's there")
    return NgmError(
        f"the tokenizer in {folder} is saved with no tokenizer.json; to convert it, install transformers, "
        f"sentencepiece and protobuf, and run: {shlex.join(['python', '-c', _CONVERT, str(folder)])}"
    )


def target_tokenizer(folder: Path) -> Path | None:
    """Marian splits its two languages differently, and a tokenizer.json beside it is for the source."""
    return Path(_saved(folder, "target.spm").name, "tokenizer.json") if _is_marian(folder) else None


def source_tokenizer(folder: Path) -> Any:
    """None unless the model has one of its own for that."""
    return _marian(folder, "source.spm") if _is_marian(folder) else None


def _is_marian(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("source.spm", "target.spm", "vocab.json"))


@cache
def _saved(folder: Path, name: str) -> "tempfile.TemporaryDirectory[str]":
    scratch = tempfile.TemporaryDirectory()
    _marian(folder, name).save(str(Path(scratch.name, "tokenizer.json")))
    return scratch


@cache
def _marian(folder: Path, name: str) -> Any:
    """SentencePiece has the pieces and their scores, and vocab.json their ids."""
    with naming_extras():
        import sentencepiece
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    own = folder / name.replace(".spm", "_vocab.json")
    ids = read_json(own if own.is_file() else folder / "vocab.json")
    with refusing(f"cannot load the tokenizer {folder / name}"):
        model = sentencepiece.SentencePieceProcessor(model_proto=(folder / name).read_bytes())
        scores = {model.id_to_piece(id_): model.get_score(id_) for id_ in range(len(model))}
        pieces = [(piece, scores.get(piece, _UNSCORED)) for piece in sorted(ids, key=ids.__getitem__)]
        tokenizer = Tokenizer(models.Unigram(pieces, ids["<unk>"]))
        spaces = normalizers.Replace(Regex(r"\s+"), " ")
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), spaces, normalizers.Strip()])
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.post_processor = processors.TemplateProcessing(
            "$0 </s>", special_tokens=[("</s>", ids["</s>"])]
        )
        tokenizer.add_special_tokens(list(filter(_MARK.fullmatch, ids)))
    return tokenizer
