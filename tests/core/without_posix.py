"""A `sitecustomize` that hides from fatbench's own modules what Windows lacks.

Libraries keep all of it, since they choose their code by the name of the system.
"""

import builtins
import os
import signal
from types import SimpleNamespace

OURS = ("bench", "methods")
POSIX_MODULES = ("fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty")
WINDOWS_SIGNALS = ("SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM")
POSIX_IN_SIGNAL = ("alarm", "pause", "pthread_", "setitimer", "sigwait")
POSIX_IN_OS = (
    *("chown", "fork", "getegid", "geteuid", "getgid", "getloadavg", "getpg", "getpriority", "getsid", "getuid"),
    *("killpg", "mkfifo", "nice", "posix_", "pread", "pwrite", "register_at_fork", "sched_", "setp", "setsid"),
    *("statvfs", "sysconf", "uname", "O_CLOEXEC", "O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "WNOHANG"),
)


def without(module, prefixes):
    return SimpleNamespace(**{name: value for name, value in vars(module).items() if not name.startswith(prefixes)})


posix_signals = [name for name in signal.Signals.__members__ if name not in WINDOWS_SIGNALS]
reduced = {"os": without(os, POSIX_IN_OS), "signal": without(signal, (*POSIX_IN_SIGNAL, *posix_signals))}
real_import = builtins.__import__


def windows_import(name, globals=None, locals=None, fromlist=(), level=0):
    if ((globals or {}).get("__package__") or "").partition(".")[0] in OURS:
        if name in POSIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}")
        if name in reduced:
            return reduced[name]
    return real_import(name, globals, locals, fromlist, level)


builtins.__import__ = windows_import
