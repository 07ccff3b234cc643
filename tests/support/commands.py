"""Runs `milepost` in real processes, forked from one that has imported it. The import is most of a command's cost."""

import multiprocessing
import os
import sys

from milepost import cli

# Not from pytest's own process, whose other threads may hold locks.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([cli.__name__])


def _main(arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv[1:] = arguments
    cli.main()


class Command:
    """As much of `subprocess.Popen` as the tests need. All its output goes to the file `log`."""

    def __init__(self, *arguments, env, log):
        log.touch()
        self._process = _CONTEXT.Process(target=_main, args=([*map(str, arguments)], env, log))
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
