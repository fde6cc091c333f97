"""Builds and drives `mock_cuda.c`. It imports nothing of fuseattn's, so a process that serves a package may use it."""

import ctypes
import importlib.util
import json
import os
import struct
import subprocess
from pathlib import Path

FIRST_ADDRESS, LAST_ADDRESS = 2**40, 2**47  # of what malloc gives


def build(folder):
    """Returns the variables under which a wrapper for the CPU compiles against the mock, and logs to the folder."""
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    (folder / "cuda.h").write_text(  # torch declares that function only in a wrapper for CUDA
        f'#include "{headers}/cuda.h"\nextern "C" int aoti_torch_get_current_cuda_stream(int, void**);\n'
    )
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", folder / "mock.so"], check=True)
    return {"CPLUS_INCLUDE_PATH": str(folder), "MOCK_CUDA_LOG": str(folder / "log")}


class Mock:
    def __init__(self):
        self.log = Path(os.environ["MOCK_CUDA_LOG"])
        self.path = self.log.with_name("mock.so")
        self.library = ctypes.CDLL(self.path)

    def set(self, name, value):
        ctypes.c_int.in_dll(self.library, f"mock_{name}").value = value

    def load(self, compiled):
        """As Triton would. Returns the function."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        assert not self.library.cuCtxSetCurrent(ctypes.c_void_p(8))
        assert not self.library.cuModuleLoadData(ctypes.byref(module), compiled.asm["cubin"])
        assert not self.library.cuModuleGetFunction(ctypes.byref(function), module, compiled.metadata.name.encode())
        assert not self.library.cuFuncSetAttribute(function, 8, compiled.metadata.shared)
        return function.value

    def take(self, tensors=()):
        """The checksums of the modules that were loaded since the last time, and the launches.

        An address becomes a place in one of the tensors, or else the number of a workspace.
        """
        lines = [*map(json.loads, self.log.read_text().splitlines())] if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        storages, workspaces = [x.untyped_storage() for x in tensors], {}

        def place(word):
            if not FIRST_ADDRESS <= word < LAST_ADDRESS:
                return word
            for number, storage in enumerate(storages):
                if 0 <= word - storage.data_ptr() < storage.nbytes():
                    return "tensor", number, word - tensors[number].data_ptr()
            return "workspace", workspaces.setdefault(word, len(workspaces)), word % 16

        def parameter(text):
            data = bytes.fromhex(text)
            first, *others = struct.unpack("I" if len(data) == 4 else f"{len(data) // 8}Q", data)
            return {"place": place(first), "map": others[:13], "bytes": others[13:]} if others else place(first)

        launches = [line | {"parameters": [*map(parameter, line["parameters"])]} for line in lines if "name" in line]
        return [line["module"] for line in lines if "module" in line], launches
