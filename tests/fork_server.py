"""The program behind `support.run_forked`: it imports once, and forks for each script.

It reads a request from each line of its input, and answers with the script's exit status.
"""

import json
import os
import signal
import sys
import types

import zarr  # noqa: F401

import tastore  # noqa: F401


def run(code, arguments, folder, environment, stdout, stderr):
    signal.alarm(300)
    for number, name in enumerate([os.devnull, stdout, stderr]):
        with open(name, "r+b") as file:
            os.dup2(file.fileno(), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[:] = ["-c", *arguments]
    sys.modules["__main__"] = script = types.ModuleType("__main__")
    exec(code, vars(script))


for line in sys.stdin:
    if not (child := os.fork()):
        run(*json.loads(line))
        break  # It ends as any interpreter does, so the exit handlers run.
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
