"""What ordinary compressors make of the same text: the figure that a model has to beat."""

import bz2
import lzma


class Compressors:
    def __init__(self) -> None:
        self._streams: dict[str, bz2.BZ2Compressor | lzma.LZMACompressor] = {
            "bzip2": bz2.BZ2Compressor(),
            "xz": lzma.LZMACompressor(),
        }
        self._sizes = dict.fromkeys(self._streams, 0)

    def add(self, data: bytes) -> None:
        for name, stream in self._streams.items():
            self._sizes[name] += len(stream.compress(data))

    def finish(self) -> tuple[str, int]:
        """The better one's name, and its output in bits."""
        sizes = {name: self._sizes[name] + len(stream.flush()) for name, stream in self._streams.items()}
        best = min(sizes, key=sizes.__getitem__)
        return best, 8 * sizes[best]
