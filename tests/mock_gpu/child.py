"""The far end of ``on_mock_gpu``: reads a call from one file, and writes (result, error, traceback) to another."""

from __future__ import annotations

import pickle
import sys
import traceback
from pathlib import Path


def answer_to(call: bytes) -> bytes:
    try:
        function, args = pickle.loads(call)
        return pickle.dumps((function(*args), None, None))
    except BaseException as error:  # pytest's own failures are not Exceptions
        return pickle.dumps((None, error if _survives_pickling(error) else None, traceback.format_exc()))


def _survives_pickling(error: BaseException) -> bool:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True


if __name__ == "__main__":
    call_file, answer_file = map(Path, sys.argv[1:])
    answer_file.write_bytes(answer_to(call_file.read_bytes()))
