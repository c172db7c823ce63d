"""An append-only list of pickled values on disk, which needs 8 bytes of memory for each."""

import os
import pickle
import tempfile
from array import array
from typing import Any


class Spool:
    """Unpickling is safe here: the file is anonymous, so it holds only what this process wrote."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("Q", [0])

    def __del__(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, value: Any) -> None:
        byte_count = self._file.write(pickle.dumps(value))
        self._offsets.append(self._offsets[-1] + byte_count)

    def __getitem__(self, index: int) -> Any:
        self._file.flush()
        start, end = self._offsets[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))
