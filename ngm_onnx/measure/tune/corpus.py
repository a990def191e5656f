"""`tune --corpus`: fit the scorer to a text, or to a part of the corpus that is held out of it."""

from contextlib import ExitStack

import numpy as np

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.neighbours import Keys
from ngm_onnx.corpus.pruning import all_but, choose_passages, stretches
from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.errors import NgmError
from ngm_onnx.generation.loop import Generator
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.evidence import Evidence, Observer
from ngm_onnx.measure.windows import MIN_TOKENS_TO_SPLIT
from ngm_onnx.passes.settings import ScorerWeights
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner

_MOST_HELD_OUT = 0.2
_VALIDATION = 6  # one window in so many says when to stop
_OWN_SHARE, _OWN_LENGTH, _OWN_BATCH = 0.25, 128, 64
_STEPS_A_WINDOW, _LEAST_STEPS = 4, 200
_FEW_TOKENS = 256  # which any vocabulary has
_RATE, _DECAY = 3e-3, 0.3


def hold_out(
    index: Index, keys: Keys | None, tokens: int, seed: int, temporary: ExitStack
) -> tuple[list[np.ndarray], Index, Keys | None]:
    """Passages of at most `tokens` in all, and the index and the keys of the rest."""
    held = choose_passages(index, min(tokens, int(_MOST_HELD_OUT * index.num_tokens)), seed)
    if np.diff(held).sum() < MIN_TOKENS_TO_SPLIT:
        raise NgmError(f"{index.num_tokens} tokens of corpus are too few to hold any out; give --text")
    rest = temporary.enter_context(
        temporary_index(stretches(index, all_but(index, held)), index.tokenizer_file)
    )
    if keys is not None:
        stays = index.tokens() != index.vocab_size
        for start, stop in held:
            stays[start:stop] = False
        moved_to = np.zeros(len(stays), np.int32)
        moved_to[stays] = np.flatnonzero(rest.tokens() != rest.vocab_size)
        kept = stays[keys.positions]
        keys = Keys(keys.projection, keys.keys[kept], moved_to[keys.positions[kept]])
    return [ids for _, ids in stretches(index, held)], rest, keys


def fit_scorer(
    observer: Observer, base: Runner, start: ScorerWeights, windows: list[np.ndarray], seed: int
) -> ScorerWeights:
    """A user has no unrelated text at hand. So the model writes some, on which the scorer must do nothing."""
    seen = [observer.observe(ids) for ids in progress("reading the evidence", windows)]
    own = [observer.observe(ids) for ids in _own_texts(base, _OWN_SHARE * sum(map(len, windows)), seed)]
    seen += [window._replace(wanted=window.p) for window in own]
    fitted = [window for at, window in enumerate(seen) if at % _VALIDATION] or seen
    steps = max(_STEPS_A_WINDOW * len(seen), _LEAST_STEPS)
    return fitting.fit(start, fitted, Evidence.join(seen[::_VALIDATION]), steps, _RATE, _DECAY)


def _own_texts(base: Runner, tokens: float, seed: int) -> list[np.ndarray]:
    """Samples, each from one random token."""
    generator, rng = Generator(base), np.random.default_rng(seed)
    prompts = rng.integers(base.vocab_size or _FEW_TOKENS, size=(int(tokens // _OWN_LENGTH), 1)).tolist()
    texts = []
    for at in progress("writing unrelated text", range(0, len(prompts), _OWN_BATCH)):
        batch = prompts[at : at + _OWN_BATCH]
        results = generator.generate_batch(
            batch, max_new_tokens=_OWN_LENGTH, temperature=1.0, seed=seed + at, stop_ids=()
        )
        texts += [np.array(prompt + result.token_ids) for prompt, result in zip(batch, results, strict=True)]
    return [ids[: base.context_length] for ids in texts]
