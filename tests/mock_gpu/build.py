"""Compiles the C files in ``native/`` into a library that takes the place of CUDA's."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

DRIVER = "libcuda.so.1"
_MANAGEMENT = "libnvidia-ml.so.1"
_NATIVE = Path(__file__).parent / "native"
_TORCH_LIBRARIES = "libc10_cuda.so libtorch_cuda.so libtorch_python.so libcaffe2_nvrtc.so".split()
_MOCKED = re.compile(r"(__cuda|cuda|cu|cublas|cudnn|cufft)[A-Z]\w*")
# These need no GPU, and do not return a status, so NVIDIA's own libraries answer them.
_LEFT_REAL = re.compile(r"cuFile|Error(Name|String)|StatusString|GetProperty|CudartVersion|LtGetVersion")
# Torch finds these with dlsym, so they are not among its imports.
_LOOKED_UP = """
    nvmlInit nvmlInit_v2 nvmlDeviceGetHandleByPciBusId_v2 nvmlDeviceGetNvLinkRemoteDeviceType
    nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlSystemGetCudaDriverVersion_v2
""".split()


def obstacle() -> str | None:
    """Why the mock cannot be built here, or None if it can. It neither imports torch nor compiles."""
    if sys.platform != "linux":
        return "the mock GPU needs Linux"
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "the mock GPU needs gcc and nm"
    if not re.search(r"^cuda\b.*= ['\"]13\.", _torch_version_file(), re.MULTILINE):
        return "the mock GPU needs a CUDA 13 build of torch"
    if not all(folder.is_dir() for folder in _header_folders()):
        return "the mock GPU needs the headers in the nvidia and triton wheels, which pip installs beside torch"
    return None


@cache
def library_folder() -> Path:
    """The folder of the built library. It is built once for each state of the sources and each installed torch."""
    digest = hashlib.sha256(f"{_torch_folder()} {_torch_version_file()}".encode())
    for source in (Path(__file__), *sorted(_NATIVE.iterdir())):
        digest.update(source.read_bytes())
    folder = Path(tempfile.gettempdir(), f"mock-gpu-{os.getuid()}-{digest.hexdigest()[:16]}")
    if not (folder / DRIVER).exists():
        # Each process builds apart and renames into place, so that none can load a half-written library.
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _compile(Path(scratch))
            for name in (_MANAGEMENT, DRIVER):
                os.replace(Path(scratch, name), folder / name)
    return folder


def _compile(folder: Path) -> None:
    # Every function that the C files leave out, such as a kernel launch, reports success. Being weak, these give way
    # to the written ones.
    defaults = folder / "defaults.c"
    defaults.write_text("".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in _called_names()))
    headers = [flag for path in _header_folders() for flag in ("-isystem", path)]
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", f"-Wl,-soname,{DRIVER}"]
    _run("gcc", *flags, *headers, *sorted(_NATIVE.glob("*.c")), defaults, "-ldl", "-o", folder / DRIVER)
    (folder / _MANAGEMENT).symlink_to(DRIVER)


def _called_names() -> list[str]:
    libraries = [_torch_folder() / "lib" / name for name in _TORCH_LIBRARIES]
    imported = {word.partition("@")[0] for word in _run("nm", "--dynamic", "--undefined-only", *libraries).split()}
    return [*sorted(name for name in imported if _MOCKED.fullmatch(name) and not _LEFT_REAL.search(name)), *_LOOKED_UP]


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the mock GPU could not be built; {command[0]} said:\n{done.stderr}")
    return done.stdout


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def _torch_version_file() -> str:
    return (_torch_folder() / "version.py").read_text(encoding="utf-8")


def _header_folders() -> list[Path]:
    # NVIDIA's runtime wheel lacks the crt/ headers that its own include. Triton's wheel has them.
    names = "nvidia/cu13/include", "nvidia/cudnn/include", "triton/backends/nvidia/include"
    return [_torch_folder().parent / name for name in names]
