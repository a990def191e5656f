"""Whole lines of code without a corpus memory:
python benchmarks/alternatives.py DATA WORK MODEL CHECKPOINT

BM25 snippets in the prompt, and one epoch of LoRA, on the lines that corpus.py judges.
It needs `pip install peft rank-bm25`. See docs/corpus.md.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from corpus import judged, lines
from domains import prepare
from rank_bm25 import BM25Okapi

import ngm_onnx
from ngm_onnx.measure.eval.lines import line_spans
from ngm_onnx.measure.eval.perplexity import score_windows

TOKENS = 12_000
SNIPPET, SNIPPETS, QUERY = 128, 2, 64
LORA_WINDOW, LORA_RANK, LORA_RATE = 512, 16, 5e-4


def pieces(index: ngm_onnx.Index, size: int) -> list[np.ndarray]:
    return [ids[at : at + size] for _, ids in index.each_document() for at in range(0, len(ids) - 1, size)]


def with_snippets(runner: ngm_onnx.Runner, index: ngm_onnx.Index, windows: list[np.ndarray]) -> np.ndarray:
    """Each line gets the snippets that best match the tokens before it, which cannot be cached."""

    def words(ids: np.ndarray) -> list[str]:
        return re.findall(r"\w+", index.decode(ids))

    snippets, best, seconds = pieces(index, SNIPPET), [], []
    search, gap = BM25Okapi([*map(words, snippets)]), index.encode("\n\n")
    for ids in windows:
        best.append(np.zeros(len(ids) - 1, int))
        for first, last in line_spans([index.decode([token], inside=True) for token in ids]):
            found = search.get_top_n(words(ids[max(first - QUERY, 0) : first]), snippets, SNIPPETS)
            prompt = np.concatenate(
                [part for snippet in found[::-1] for part in (snippet, gap)] + [ids[:last]]
            )
            start = time.perf_counter()
            logits = runner.start(len(prompt)).step(prompt[None], keep=last - first + 1)
            seconds.append(time.perf_counter() - start)
            best[-1][first - 1 : last] = logits[0].argmax(-1)
    print(f"BM25: a prefill of {np.mean(seconds):.2f} s for each line")
    return np.concatenate(best)


def with_lora(checkpoint: str, index: ngm_onnx.Index, windows: list[np.ndarray]) -> np.ndarray:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), config)
    batches, optimizer = pieces(index, LORA_WINDOW), torch.optim.AdamW(model.parameters(), LORA_RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    start = time.perf_counter()
    for at in torch.randperm(len(batches)):
        ids = torch.tensor(batches[at][None].astype(int))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"LoRA: {time.perf_counter() - start:.0f} s of training")
    with torch.no_grad():
        return np.concatenate(
            [model(torch.tensor(ids[None, :-1].astype(int))).logits[0].argmax(-1) for ids in windows]
        )


def main(data: Path, work: Path, model: Path, checkpoint: str) -> None:
    domain, runner = prepare(data, work)["python"], ngm_onnx.Runner(model)
    index, windows = ngm_onnx.Index(domain.index(model)), judged(model, domain, TOKENS)
    base = score_windows(runner, windows, "base").best
    print("BM25:", lines(model, windows, with_snippets(runner, index, windows), base), flush=True)
    print("LoRA:", lines(model, windows, with_lora(checkpoint, index, windows), base))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), sys.argv[4])
