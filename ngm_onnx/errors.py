"""The exception that a user's input can cause, and the message for a missing extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_EXTRA_OF_MODULE = {
    "filelock": "index",
    "huggingface_hub": "index",
    "inscriptis": "documents",
    "jinja2": "index",
    "jiwer": "audio",
    "lm_eval": "eval",
    "lxml": "documents",
    "mammoth": "documents",
    "matplotlib": "eval",
    "msgspec": "index",
    "nbformat": "documents",
    "onnxruntime": "cpu",
    "onnxruntime_ep_webgpu": "webgpu",
    "openvino": "openvino",
    "optimum": "export",
    "pathspec": "index",
    "PIL": "audio",
    "pyarrow": "documents",
    "pypdfium2": "documents",
    "scipy": "cpu",
    "sentencepiece": "export",
    "soundfile": "audio",
    "soxr": "audio",
    "tokenizers": "index",
    "torch": "export",
    "transformers": "export",
}


class NgmError(Exception):
    """A refusal. The message names the cause and is meant for the user."""


class NoPlaceForNgm(NgmError):
    """The model is sound, but NGM cannot be placed in it for certain. A corpus or terms still can."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to what fits in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def refusing(what: str, errors: type[Exception] | tuple[type[Exception], ...] = Exception) -> Iterator[None]:
    """Turn another library's error into a refusal. By default any, as few have one class for all theirs."""
    try:
        yield
    except errors as error:
        raise NgmError(f"{what}: {first_line(error)}") from error


def check_format(what: str, found: object, newest: int) -> None:
    """Whatever this or an earlier release stored opens."""
    if type(found) is not int or not 1 <= found <= newest:
        raise NgmError(
            f"{what} has format {found!r}, and this ngm_onnx reads up to {newest}; upgrade ngm_onnx"
        )


def install_command(extras: str) -> str:
    """By name only where a wheel is installed: pip then keeps that, and just adds the extras' libraries."""
    checkout = Path(__file__).parents[1]
    if (checkout / "pyproject.toml").is_file():
        return f'pip install ".[{extras}]" in {checkout}'
    return f'pip install "ngm-onnx[{extras}]"'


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
                f"one by one, install them again in one command, such as {install_command('cpu,eval,export')}"
            ) from error
        extra = _EXTRA_OF_MODULE[module]
        raise NgmError(
            f"{module} is not installed; it comes with the '{extra}' extra: run {install_command(extra)}"
        ) from error
