"""Finds a process group's sockets and shuts them down, which is the only way to end a gloo collective early.

Gloo's `abort` does nothing, and it does not show its sockets. But each group has one epoll instance, which watches the
group's listener and its connections and nothing else, and Linux lists those in /proc. Elsewhere nothing is found.
"""

import os
import re
import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_WATCHED = re.compile(r"^tfd:\s*(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)
_lock = threading.RLock()
_exempt: set[int] = set()

Socket = tuple[int, int]  # A descriptor and an inode. The descriptor alone may have been reused.


def listeners() -> set[int]:
    """The inodes of the listening sockets that an epoll instance watches, less those from `exempt_listeners`."""
    with _lock:
        return {inode for watched in _epolls() for inode, each in _opened(watched) if _listens(each)} - _exempt


@contextmanager
def exempt_listeners() -> Iterator[None]:
    """Keep the listeners that a short block opens from being taken for those of a group that another thread makes."""
    with _lock:
        earlier = set(_exempt)
        _exempt.clear()
        before = listeners()
        try:
            yield
        finally:
            _exempt.update(listeners() - (before - earlier))


def shut_down_beside(own_listeners: Collection[int]) -> None:
    """Shut down the connections that share an epoll instance with one of these listeners."""
    for watched in _epolls():
        if any(inode in own_listeners for _, inode in watched):
            for _, each in _opened(watched):
                if not _listens(each):  # Gloo would end the process if `accept` failed.
                    with suppress(OSError):
                        each.shutdown(socket.SHUT_RDWR)


def shut_down_to(address: tuple[str, int]) -> None:
    """Shut down this process's connections to a server."""
    found = [(number, int(target[8:-1])) for number, target in _descriptors() if target.startswith("socket:[")]
    for _, each in _opened(found):
        with suppress(OSError):
            peer = each.getpeername()
            if isinstance(peer, tuple) and (str(peer[0]).removeprefix("::ffff:"), peer[1]) == address:
                each.shutdown(socket.SHUT_RDWR)


def _descriptors() -> Iterator[tuple[int, str]]:
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with suppress(OSError):  # It has been closed meanwhile.
            yield int(name), os.readlink(f"/proc/self/fd/{name}")


def _epolls() -> Iterator[list[Socket]]:
    """What each epoll instance watches."""
    for number, target in _descriptors():
        if target == "anon_inode:[eventpoll]":
            with suppress(OSError):
                text = Path(f"/proc/self/fdinfo/{number}").read_text()
                yield [(int(descriptor), int(inode, 16)) for descriptor, inode in _WATCHED.findall(text)]


def _opened(sockets: list[Socket]) -> Iterator[tuple[int, socket.socket]]:
    """Each one that is still open, with its inode. It is a duplicate, which its owner cannot close under us."""
    for descriptor, inode in sockets:
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") != f"socket:[{inode}]":
                continue
            copy = os.dup(descriptor)
            try:
                if os.fstat(copy).st_ino == inode:
                    # With this flag Python leaves the socket's mode alone, whatever its default timeout is.
                    each = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, copy)
                    try:
                        yield inode, each
                    finally:
                        each.detach()
            finally:
                os.close(copy)


def _listens(each: socket.socket) -> bool:
    return bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
