"""Folders that are built once, whichever process asks first, and the tools that live in such folders."""

import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock

CACHE = Path(__file__).parents[2] / ".cache"


def built_once(folder, build):
    """`folder`, filled by `build(empty_folder)` unless it exists. It appears whole or not at all."""
    if not folder.exists():
        work = folder.parent / ".building" / folder.name
        work.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{work}.lock"):
            if not folder.exists():
                shutil.rmtree(work, ignore_errors=True)
                work.mkdir()
                build(work)
                work.rename(folder)
    return folder


def builder_python():
    """A Python for GenAI's builder, which needs transformers 5 where Optimum needs 4.

    It sees this environment's packages behind its own, so torch is not installed twice.
    """

    def install(folder):
        venv.create(folder, symlinks=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, "--no-compile", "transformers>=5,<6"], check=True)

    return built_once(CACHE / "genai-builder", install) / "bin/python"


def node_modules():
    """A `node_modules` folder that holds transformers.js."""
    return _npm_install("transformers-js", "@huggingface/transformers@4")


def browser_modules():
    """A `node_modules` folder that holds a release of onnxruntime-web, and Playwright to drive a browser.

    transformers.js pins a development build of onnxruntime-web, and so it lives apart.
    """
    return _npm_install("browser", "onnxruntime-web@1", "playwright-core@1")


def _npm_install(name, *packages):
    def install(folder):
        (folder / "package.json").write_text("{}")
        npm = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([*npm, *packages], cwd=folder, check=True)

    return built_once(CACHE / name, install) / "node_modules"
