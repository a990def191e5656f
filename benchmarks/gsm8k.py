"""Write GSM8K as a task that reads local files, and that also measures repetition.

    python benchmarks/gsm8k.py DATA gsm8k-task
    python -m ngm_onnx eval MODEL --tasks gsm8k-task/gsm8k.yaml --limit 100 --batch-size 20

DATA holds gsm8k-train.jsonl and gsm8k-test.jsonl. The answer is the number after ####, or else the last one.
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

TASK = """\
task: gsm8k_local
dataset_path: json
dataset_kwargs: {dataset}
output_type: generate_until
test_split: test
fewshot_split: train
fewshot_config: {{sampler: first_n}}
num_fewshot: 2
doc_to_text: "Question: {{{{question}}}}\\nAnswer:"
doc_to_target: "{{{{answer}}}}"
generation_kwargs: {{until: ["Question:"], do_sample: false, max_gen_toks: 192}}
process_results: !function gsm8k.score
metric_list:
  - {{metric: accuracy, aggregation: mean, higher_is_better: true}}
  - {{metric: repeated_4grams, aggregation: mean, higher_is_better: false}}
"""


def final_number(text: str) -> float | None:
    before, _, after = text.replace(",", "").partition("####")
    number = re.compile(r"-?\d+(?:\.\d+)?")
    return next(map(float, number.findall(after) or reversed(number.findall(before))), None)


def score(problem: dict[str, Any], outputs: list[str]) -> dict[str, float]:
    """Whether the answer is right, and the share of its word 4-grams that came earlier in it."""
    words = outputs[0].split()
    grams = [tuple(words[at : at + 4]) for at in range(len(words) - 3)]
    return {
        "accuracy": float(final_number(outputs[0]) == final_number(problem["answer"])),
        "repeated_4grams": 1 - len(set(grams)) / len(grams) if grams else 0.0,
    }


def write_task(data: Path, folder: Path) -> Path:
    files = {split: str((data / f"gsm8k-{split}.jsonl").resolve(strict=True)) for split in ("train", "test")}
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(__file__, folder / "gsm8k.py")  # the harness looks for `score` beside the task
    (folder / "gsm8k.yaml").write_text(TASK.format(dataset=json.dumps({"data_files": files})))
    return folder / "gsm8k.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="a folder for the task")
    args = parser.parse_args()
    print(write_task(args.data, args.output))


if __name__ == "__main__":
    main()
