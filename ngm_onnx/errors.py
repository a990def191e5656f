"""The one exception that a user's input can cause, and the message for a missing extra."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRA_OF_MODULE = {
    "huggingface_hub": "index",
    "jinja2": "cpu",
    "lm_eval": "eval",
    "matplotlib": "eval",
    "onnxruntime": "cpu",
    "openvino": "openvino",
    "optimum": "export",
    "pydivsufsort": "index",
    "scipy": "eval",
    "tokenizers": "index",
    "torch": "export",
    "transformers": "export",
}


class NgmError(Exception):
    """A refusal. The message names the cause and is meant for the user."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to what fits in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def naming_extras() -> Iterator[None]:
    """Turn the failed import of an optional dependency into the command that installs it."""
    try:
        yield
    except ImportError as error:
        module = (error.name or "").partition(".")[0]
        if module == "ngm_onnx":
            raise
        if not isinstance(error, ModuleNotFoundError) or module not in _EXTRA_OF_MODULE:
            raise NgmError(
                f"a library is missing or does not fit the others: {first_line(error)}; if you added extras "
                'one by one, install them again in one command, such as pip install ".[cpu,eval,export]"'
            ) from error
        extra = _EXTRA_OF_MODULE[module]
        raise NgmError(
            f"{module} is not installed; it comes with the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the ngm_onnx checkout'
        ) from error
