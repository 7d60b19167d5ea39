"""Imports torch once, and forks an interpreter for each line of its input. Importing torch is most of a short run.

A child has what `python ARGUMENTS` would have by that point, and nothing of hal. It must not use `torch.compile`.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib.machinery import PathFinder

import torch  # noqa: F401


def next_child():
    """Returns only in a child. The server prints each one's exit status."""
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def become(arguments, environment, outputs, timeout):
    signal.alarm(timeout)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    old, new = (variables["PYTHONPATH"].split(os.pathsep) for variables in (os.environ, environment))
    sys.path[:] = [os.getcwd(), *new, *(folder for folder in sys.path[1:] if folder not in old)]
    os.environ.clear()
    os.environ.update(environment)
    if customise := PathFinder.find_spec("sitecustomize", new):
        runpy.run_path(customise.origin)
    kind, program, *rest = arguments
    sys.argv[:] = kind, *rest
    if kind == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


become(**next_child())
