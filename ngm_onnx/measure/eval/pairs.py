"""Perplexity for an encoder-decoder: of each record's target, given its source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ngm_onnx.corpus.overlap import SHORTEST_DOCUMENT, Overlap
from ngm_onnx.decoder.config import context_length, source_kind
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.generation.reading import Reader
from ngm_onnx.measure.scoring import Scores, score_logits
from ngm_onnx.measure.windows import Sample, Texts, check_limits
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.chat import Chat
from ngm_onnx.text.documents import as_paths, read_documents
from ngm_onnx.text.files import suffix_of
from ngm_onnx.text.records import SUFFIXES
from ngm_onnx.text.tokens import encode

_USUAL_FIELDS = ("source", "target")


@dataclass(frozen=True)
class Pairs(Sample):
    """Each window is a target. Its first entry only stands for the decoder's start."""

    sources: list[str]

    @classmethod
    def sample(
        cls,
        model: StrPath,
        texts: Texts,
        fields: Sequence[str] | None,
        *,
        corpora: Sequence[Overlap],
        window: int,
        max_tokens: int,
        seed: int,
    ) -> "Pairs":
        """Random records, of at most `max_tokens` in all (0: any). A target is cut to one window."""
        check_limits(window, max_tokens, seed)
        files = ModelFiles.find(model)
        chat, window = Chat(files.folder), min(window, (context_length(files) or window + 1) - 1)
        if source_kind(files) != "text":
            raise NgmError(
                "this model takes a sound or an image, not a text; judge a speech model with --audio"
            )
        if len(fields := fields or _USUAL_FIELDS) != 2:
            raise NgmError(
                "an encoder-decoder is judged on records: name two fields, as --field SOURCE,TARGET"
            )
        if any(path.is_file() and suffix_of(path) not in SUFFIXES for path in as_paths(texts)):
            raise NgmError(
                "an encoder-decoder is judged on records, as in JSON Lines, with a source and a target"
            )
        sources, targets = (dict(read_documents(texts, [field])) for field in fields)
        pairs, left_out = [], 0
        for name in (
            name for name, text in sources.items() if text.strip() and targets.get(name, "").strip()
        ):
            ids = encode(chat.tokenizer, targets[name])
            new = min(
                (sum(map(len, corpus.new_parts(np.array(ids)))) for corpus in corpora), default=len(ids)
            )
            if new < len(ids) >= SHORTEST_DOCUMENT:
                left_out += len(ids)
            else:
                pairs.append((sources[name], np.array([0, *ids, *sorted(chat.stop_ids)[:1]][:window])))
        if not pairs:
            why = "the corpus holds every target" if left_out else "no record has both a source and a target"
            raise NgmError(f"there is nothing to judge by: {why}")
        order = np.random.default_rng(seed).permutation(len(pairs))
        tokens = np.cumsum([len(pairs[at][1]) - 1 for at in order])
        kept = [
            pairs[at]
            for at in sorted(order[: max(tokens.searchsorted(max_tokens or tokens[-1], "right"), 1)])
        ]
        return cls([ids for _, ids in kept], int(tokens[-1]), left_out, [source for source, _ in kept])

    def score(self, runner: Runner, label: str) -> Scores:
        reader, parts = Reader(runner, Chat(runner.files.folder)), []
        for source, window in progress(
            label, zip(self.sources, self.windows, strict=True), total=len(self.sources)
        ):
            (task,) = reader.tasks(reader.source_ids(source, cut=True))
            ids = np.array([[*task.ids, *window[1:-1]]])
            logits = runner.start(ids.size, encoded=task.encoded).step(ids, keep=len(window) - 1)
            parts.append(score_logits(logits[0], window[1:]))
        return Scores.join(parts)
