"""Give an exported ONNX language model an n-gram memory, with no training.

The public names are listed in __init__.pyi. Each is imported on first use, so that a verb loads only the
libraries that it needs.
"""

import lazy_loader

from ngm_onnx.errors import naming_extras

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = naming_extras()(_import_name)
