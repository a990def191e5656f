import sys

from ngm_onnx.cli import main

sys.exit(main())
