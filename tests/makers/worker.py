"""Answers the calls of `packages.call`, which come pickled on standard input."""

import os
import pickle
import sys
import traceback
from importlib import import_module


def serve(module, *packages):
    # On PYTHONPATH, the `tests` package that AutoGPTQ ships would have hidden ours.
    sys.path[:0] = packages
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The makers print.
    while sys.stdin.buffer.peek(1):
        name, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(import_module(module), name)(*arguments, **options), None
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
