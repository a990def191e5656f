import pytest

from ngm_onnx import read_documents


@pytest.fixture
def write(tmp_path):
    """Writes files, given by their relative paths, and returns the folder."""

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write


@pytest.fixture
def read(write):
    """The texts of one file, which is named."""

    def read(name, content, fields=None, **options):
        return [text for _, text in read_documents(write({name: content}) / name, fields, **options)]

    return read
