"""Calls of a module's functions in another Python process, which starts on first use and is kept."""

import atexit
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path


class Worker:
    def __init__(self, python=sys.executable, prelude=""):
        self._command = [python, "-c", f"{prelude}\nimport {__name__} as worker\nworker.serve()"]
        self._process = None

    def __call__(self, function, *arguments, **options):
        if self._process is None or self._process.poll() is not None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, cwd=Path(__file__).parents[1], **pipes)
            atexit.register(self._process.communicate)
        pickle.dump((function, arguments, options), self._process.stdin)
        self._process.stdin.flush()
        result, error = pickle.load(self._process.stdout)
        if error:
            raise RuntimeError(f"in the worker process: {error}")
        return result


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not land among the replies
    while sys.stdin.buffer.peek():
        function, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump((function(*arguments, **options), None), replies)
        except Exception:
            pickle.dump((None, traceback.format_exc()), replies)
        replies.flush()
