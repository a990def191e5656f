"""Fit the starting weights of the drafter's guesses: python benchmarks/fit_guesses.py MODEL DATA DRAFT_CORPUS

It is a logistic regression on the model's answers to the tuning half of the prompts, guessed with and without
earlier outputs and the draft corpus, and on its completions with the tuning repository as its own corpus.
Answers that loop are left out. It prints the value for `WEIGHTS` in ngm_onnx/generation/guessing.py.
"""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, product, zip_longest
from pathlib import Path

import numpy as np
from domains import write
from scipy import optimize, special
from workloads import loops, prompts, repository

import ngm_onnx
from ngm_onnx.generation.guessing import Guesser, spell
from ngm_onnx.passes.stored_corpus import lookup_in

Answer = tuple[list[int], list[int]]
Offer = tuple[list[float], bool]


def answers(generator: ngm_onnx.Generator, texts: Iterable[str], raw: bool) -> list[Answer]:
    encoded = (generator.chat.encode(text, raw) for text in texts)
    pairs = ((ids, generator.generate(ids, max_new_tokens=192).token_ids) for ids in encoded)
    return [(ids, answer) for ids, answer in pairs if not loops(answer)]


def offers(guesser: Guesser, pairs: list[Answer], remembers: bool) -> Iterator[Offer]:
    for prompt, answer in pairs:
        for at, token in enumerate(answer):
            yield from ((g.features, g.token == token) for g in guesser.offers(spell(prompt + answer[:at])))
        if remembers:
            guesser.remember(answer)


def fit(seen: list[Offer]) -> np.ndarray:
    x, right = map(np.array, zip(*seen, strict=True))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        z = x @ weights
        return np.mean(np.logaddexp(0, z) - right * z), (special.expit(z) - right) @ x / len(x)

    return optimize.minimize(loss, np.zeros(x.shape[1]), jac=True).x


def main(model: Path, data: Path, draft_corpus: Path) -> None:
    in_turn = filter(None, chain(*zip_longest(*prompts(data, held_out=False).values())))
    pairs, seen = answers(ngm_onnx.Generator(model), in_turn, raw=False), []
    for index, remembers in product((None, ngm_onnx.Index(draft_corpus)), (False, True)):
        seen += offers(Guesser(index), pairs, remembers)
    files, passages = repository(held_out=False, count=60)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = write(Path(scratch, "repository.jsonl"), files)
        generator = ngm_onnx.Generator(ngm_onnx.transform(model, Path(scratch, "model"), corpus=corpus).model)
        seen += offers(
            Guesser(None, lookup_in(generator.runner.corpus_tables)),
            answers(generator, passages, raw=True),
            False,
        )
    print(fit(seen).round(1).tolist())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
