"""`export`: a PyTorch checkpoint to ONNX. The only module that knows Optimum."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.errors import NgmError, first_line, naming_extras
from ngm_onnx.folders import StrPath, new_folder
from ngm_onnx.hub import could_be_hub_id
from ngm_onnx.progress import Remarks

SOURCE_KEY = "ngm_onnx.source"
"""In an export's metadata: the Hub id that `verify` takes as its reference."""


def is_exportable(source: StrPath) -> bool:
    """Whether this names PyTorch weights: a Hub id that is no local path, or a folder with no graph."""
    path = Path(source)
    if path.exists():
        return (path / "config.json").is_file() and not any(path.rglob("*.[oO][nN][nN][xX]"))
    is_in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return could_be_hub_id(source) and not is_in_local_folder


def default_folder(source: StrPath, dtype: str = "fp32") -> Path:
    return Path("exported", Path(source).resolve().name + ("" if dtype == "fp32" else f"-{dtype}"))


def export(
    source: StrPath, output: StrPath | None = None, dtype: str = "fp32", *, force: bool = False
) -> Path:
    """Export a Hub id or a local folder, with its KV cache, tokenizer and configs. Returns the folder."""
    if dtype not in ("fp32", "fp16"):
        raise NgmError(f"dtype must be fp32 or fp16, not {dtype!r}")
    local = Path(source).exists()
    if not (Path(source, "config.json").is_file() if local else is_exportable(source)):
        raise NgmError(f"{source} is neither a Hub id nor a folder with a config.json")
    folder = Path(output or default_folder(source, dtype))
    with new_folder(folder, "export", force=force, sources=[Path(source)] * local) as staged:
        print(f"Exporting {source} to {folder} with Optimum ...", file=Remarks())
        _run_optimum(str(source), staged, dtype)
        for graph in staged.glob("*.onnx"):
            model = ir.load(graph)
            if not local:  # a path of the user's machine should not travel with the model
                model.metadata_props[SOURCE_KEY] = str(source)
            # With a large decoder's weights in a file of their own, no later verb has to parse them.
            moves = graph.name == "model.onnx" and not graph.with_name("model.onnx_data").exists()
            ir.save(
                model, graph, external_data="model.onnx_data" if moves else None, size_threshold_bytes=1024
            )
    return folder


@contextlib.contextmanager
def exported(source: StrPath) -> Iterator[Path]:
    """The default folder if it is free or holds this Hub id already, and otherwise a temporary one."""
    folder = default_folder(source)
    if not folder.exists():
        yield export(source)
    elif _recorded_source(folder) == str(source):
        yield folder
    else:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            yield export(source, Path(scratch, folder.name))


def _recorded_source(folder: Path) -> str | None:
    has_graph = any(folder.glob("*.onnx"))
    return ModelFiles.find(folder).load().metadata_props.get(SOURCE_KEY) if has_graph else None


def _run_optimum(source: str, folder: Path, dtype: str) -> None:
    with warnings.catch_warnings(), contextlib.redirect_stdout(Remarks()), naming_extras():
        warnings.simplefilter("ignore")  # the tracer warns of each Python value that it records
        logging.disable(logging.WARNING)
        try:
            from optimum.exporters.onnx import main_export

            main_export(
                source,
                folder,
                task=f"{_task(source)}-with-past",
                dtype=dtype,
                library_name="transformers",
                do_validation=False,
                trust_remote_code=False,
            )
        except ImportError:
            raise
        except Exception as error:  # Optimum, transformers and the Hub client each raise their own
            what = source if Path(source).exists() else f"{source} (no such path, so taken as a Hub id)"
            raise NgmError(f"cannot export {what}: {first_line(error)}") from error
        finally:
            logging.disable(logging.NOTSET)


def _task(source: str) -> str:
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if not config.is_encoder_decoder:
        return "text-generation"
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return "automatic-speech-recognition"
    takes_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return "text2text-generation" if takes_text else "image-to-text"
