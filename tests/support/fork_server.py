"""Python processes that start in milliseconds, as forks of one that has done their imports.

    subprocess.run([*PYTHON, "-Werror", "-m", "loopwright", "runs"])

The result is a real child of the test's process, with its own arguments, streams, folder and
environment. Where that cannot be arranged, as outside Linux, the same words start Python anew.
A flag must be one word. A test of what a process imports, or one that sets a variable such as
PYTHONHASHSEED, needs `sys.executable` instead.
"""

import ctypes
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import takewhile
from pkgutil import walk_packages
from threading import Lock
from types import ModuleType

_OPTION = "-Xpreload="  # Python accepts any -X option
_LIBRARY = ",".join(
    [
        *(f"anyio._backends._{name}" for name in ("asyncio", "trio")),
        *(f"loopwright.{name}" for name in ("core", "datasets", "flows", "graph", "llm")),
        *(f"loopwright.{name}" for name in ("stores", "testing")),
    ]
)
_SERVERS = "loopwright.serve,mcp.server,uvicorn.protocols.http.auto"
PYTHON = [sys.executable, _OPTION + _LIBRARY]
PYTHON_FOR_SERVERS = [sys.executable, f"{_OPTION}{_LIBRARY},{_SERVERS}"]
_LONGEST_ORDER = 1 << 17
_SET_CHILD_SUBREAPER = 36


@contextmanager
def serving():
    """Have `subprocess` get those processes from fork servers."""
    usual, servers, owner = subprocess.Popen._execute_child, {}, os.getpid()
    usual_environment, lock = dict(os.environ), Lock()

    # The arguments that follow `shell` begin with both ends of each of the three pipes.
    def execute(self, args, executable, preexec_fn, close_fds, fds, cwd, env, *rest):
        words = [*map(os.fsdecode, args)] if isinstance(args, list | tuple) else []
        if not "".join(words[1:2]).startswith(_OPTION) or os.getpid() != owner:
            return usual(self, args, executable, preexec_fn, close_fds, fds, cwd, env, *rest)
        assert not (executable or preexec_fn or fds), "a fork cannot have these"
        flags = tuple(
            takewhile(lambda word: word[0] == "-" and word not in ("-c", "-m"), words[1:])
        )
        pipes, is_own_session = rest[3:9], rest[-2]
        ends = pipes[0], pipes[3], pipes[5]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        environment = dict(os.environ if env is None else env)
        order = words[1 + len(flags) :], os.path.abspath(cwd or "."), environment, is_own_session
        with lock:
            if flags not in servers:
                servers[flags] = stack.enter_context(_server(flags, usual_environment))
            self.pid = _adopt(servers[flags], order, streams)
        self._child_created = True
        return self._close_pipe_fds(*pipes)

    with ExitStack() as stack:
        if sys.platform == "linux":
            subprocess.Popen._execute_child = execute
            stack.callback(setattr, subprocess.Popen, "_execute_child", usual)
        yield


@contextmanager
def _server(flags, environment):
    """Start a server. It ends when its line closes, however this process ends."""
    line, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", *flags, __file__, str(far_end.fileno())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [far_end.fileno()]}
    with subprocess.Popen(command, cwd="/", env=environment, **pipes) as server, line:
        far_end.close()
        try:
            assert line.recv(32), "the fork server did not start"
            yield line
        finally:
            server.kill()


def _adopt(line, order, streams):
    """Return the pid of a new fork. Its parent ends at once, which makes it this process's."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        socket.send_fds(line, [json.dumps(order, default=os.fspath).encode()], streams)
        pid, is_orphaned = line.recv(32), line.recv(32)
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    assert is_orphaned, "the fork server has died"
    return int(pid)


def _wait_for_order(line):
    """Serve for ever, and return only in a fork, with its order."""
    line.send(b"ready")
    while True:
        order, streams, _, _ = socket.recv_fds(line, _LONGEST_ORDER, 3)
        if not order:
            os._exit(0)
        if (parent := os.fork()) == 0:
            if (child := os.fork()) == 0:
                return json.loads(order), streams
            line.send(b"%d" % child)
            os._exit(0)
        for stream in streams:
            os.close(stream)
        os.waitpid(parent, 0)
        line.send(b"orphaned")


def _main():
    gc.disable()
    for name in sys._xoptions["preload"].split(","):
        module = import_module(name)
        if name.startswith("loopwright"):  # whose packages load their parts on demand
            for part in walk_packages(module.__path__, f"{name}."):
                import_module(part.name)
    # pydantic loads its own parts, and looks for plugins, when it first meets a type.
    import_module("pydantic").TypeAdapter(import_module("loopwright").Message).json_schema()
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as line:
        (words, folder, environment, is_own_session), streams = _wait_for_order(line)
    if is_own_session:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _run(*words)


def _run(first, *rest):
    """Run a program as the interpreter would."""
    program = sys.modules["__main__"] = ModuleType("__main__")
    if first == "-m":
        sys.argv[:] = [first, *rest[1:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec"), vars(program))
    else:
        sys.argv[:] = [first, *rest]
        program.__file__ = os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(program.__file__))
        with open(first, "rb") as script:
            code = compile(script.read(), program.__file__, "exec")
        exec(code, vars(program))


if __name__ == "__main__":
    _main()
