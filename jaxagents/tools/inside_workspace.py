"""This is the program that starts a workspace's shell, inside the sandbox.

It limits itself, enters any root file system, gives up its rights, and then becomes the shell. It
runs for every command, so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]
import os
import resource
import sys


def main(command: str, root: str, folder: str, *numbers: str) -> None:
    """Becomes a shell in `folder`. A `user`, `memory` or `processes` of 0 is left alone."""
    user, file_bytes, memory, processes = map(int, numbers)
    if root:
        os.chroot(root)
    if user:
        os.setgid(user)
        os.setuid(user)
    os.chdir(folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    for kind, value in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_NPROC, processes)):
        if value:
            resource.setrlimit(kind, (value, value))
    _signal.signal(
        _signal.SIGPIPE, _signal.SIG_DFL
    )  # Python ignores it, and `yes | head` must not.
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    os.write(1, b"\0")  # What follows this mark is the command's, and no failure of the sandbox.
    os.execv(shell, [shell, "-c", command])


if __name__ == "__main__":
    main(*sys.argv[1:])
