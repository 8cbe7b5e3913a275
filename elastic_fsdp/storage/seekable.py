"""The part of a read-only file that keeps its position, for libraries that want a file in place of ranges."""

import io


class SeekableFile(io.RawIOBase):
    """A file of `size` bytes. A subclass reads at `_position`, and moves it on."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
