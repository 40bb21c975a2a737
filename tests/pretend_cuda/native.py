"""Builds and loads device.cpp, which must register its hooks before torch asks for them."""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TORCH = Path(importlib.util.find_spec("torch").origin).parent


def _build():
    source = Path(__file__).with_name("device.cpp")
    installed = f"{TORCH} {(TORCH / 'version.py').read_text()}".encode()
    key = hashlib.sha256(source.read_bytes() + installed).hexdigest()[:12]
    built = Path(tempfile.gettempdir(), f"pretend-cuda-{os.getuid()}-{key}.so")
    if not built.exists():
        part = f"{built}.{os.getpid()}"
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
        flags += [f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", source, *flags, "-o", part], check=True)
        os.replace(part, built)
    return built


assert "torch" not in sys.modules, "import pretend_cuda before torch"
library = ctypes.CDLL(str(_build()))
