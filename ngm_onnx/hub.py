"""Telling a Hugging Face Hub id from a path."""

import re


def could_be_hub_id(source: object) -> bool:
    """`name` or `owner/name`, unless it ends like one of a model's files."""
    is_file_name = str(source).lower().endswith((".onnx", ".json"))
    return not is_file_name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(source)) is not None
