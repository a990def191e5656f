"""Fit the starting weights of the drafter's guesses: python benchmarks/fit_guesses.py MODEL DATA DRAFT_CORPUS

It is a logistic regression on the model's answers to the tuning half of the prompts, guessed with and
without earlier outputs and the corpus. It prints the value for `WEIGHTS` in ngm_onnx/generation/guessing.py.
"""

import sys
from itertools import chain, product, zip_longest
from pathlib import Path

import numpy as np
from scipy import optimize, special
from workloads import prompts

import ngm_onnx
from ngm_onnx.generation.guessing import Guesser, spell


def fit(answers: list[tuple[list[int], list[int]]], corpus: ngm_onnx.Index) -> np.ndarray:
    offers = []
    for index, remembers in product((None, corpus), (False, True)):
        guesser = Guesser(index)
        for prompt, answer in answers:
            for t, token in enumerate(answer):
                offers += [(g.features, g.token == token) for g in guesser.offers(spell(prompt + answer[:t]))]
            if remembers:
                guesser.remember(answer)
    x, right = map(np.array, zip(*offers, strict=True))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        z = x @ weights
        return np.mean(np.logaddexp(0, z) - right * z), (special.expit(z) - right) @ x / len(x)

    return optimize.minimize(loss, np.zeros(x.shape[1]), jac=True).x


if __name__ == "__main__":
    model, data, draft_corpus = map(Path, sys.argv[1:])
    generator = ngm_onnx.Generator(model)
    in_turn = filter(None, chain(*zip_longest(*prompts(data, held_out=False).values())))
    pairs = [(generator.chat.encode(p), generator.generate(p, max_new_tokens=192).token_ids) for p in in_turn]
    print(fit(pairs, ngm_onnx.Index(draft_corpus)).round(1).tolist())
