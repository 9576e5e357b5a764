"""The real Triton server and its client, from NVIDIA's wheels, on loopback.

Their pins of NumPy, protobuf and ml-dtypes are at odds with ours, so they are installed apart and
without dependencies, by `python -m tests.serving.triton_server`, which `make test` runs.
"""

import contextlib
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

FOLDER = Path(sys.prefix, "triton")
_WHEELS = "nvidia-pytriton==0.7.0", "tritonclient==2.75.0"
_HOME = FOLDER / "pytriton" / "tritonserver"
_PYTHON = sysconfig.get_python_version()


def why_unavailable():
    libc, version = platform.libc_ver()
    is_recent = libc == "glibc" and tuple(map(int, version.split("."))) >= (2, 35)
    if not is_recent or platform.machine() not in ("x86_64", "aarch64"):
        return "nvidia-pytriton has wheels only for glibc 2.35 or later, on x86_64 and aarch64"
    if sys.version_info >= (3, 14):
        return f"nvidia-pytriton has no backend for Python {_PYTHON}"
    return None


def install():
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    subprocess.run([*pip, "--target", FOLDER, *_WHEELS], check=True)
    stub = _HOME / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    shutil.copy(stub, _HOME / "backends" / "python")


@contextlib.contextmanager
def serving(repository, log):
    """Gives the HTTP and gRPC addresses. The log is complete afterwards.

    The server's own Python lacks trtsub. As in the image of the manual, each model names ours.
    """
    assert _HOME.is_dir(), "Install Triton with: python -m tests.serving.triton_server"
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        http, grpc = a.getsockname()[1], b.getsockname()[1]
    command = [
        _HOME / "bin" / "tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={_HOME / 'backends'}",
        *("--http-address=127.0.0.1", f"--http-port={http}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={grpc}"),
        *("--allow-metrics=false", "--allow-sagemaker=false", "--allow-vertex-ai=false"),
    ]
    ours = _python_like_ours(log.parent / "python")
    for config in repository.glob("*/config.pbtxt"):
        with config.open("a") as out:
            print(
                f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{ours}" }} }}',
                file=out,
            )
    libraries = FOLDER / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PATH": os.defpath,
    }
    with log.open("wb") as out:
        server = subprocess.Popen(
            command, env=environment, stdout=out, stderr=out, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 300
        while b"Started HTTPService" not in (told := log.read_bytes()):
            is_starting = server.poll() is None and time.monotonic() < deadline
            assert is_starting, told.decode(errors="replace")
            time.sleep(0.1)
        yield f"127.0.0.1:{http}", f"127.0.0.1:{grpc}"
    finally:
        server.terminate()
        try:
            server.wait(120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _python_like_ours(folder):
    """The backend ignores PYTHONPATH, and takes the environment of the first python3 on PATH."""
    venv.create(folder, symlinks=True)
    paths = [str(Path(__file__).parents[2]), *sys.path]
    (folder / f"lib/python{_PYTHON}/site-packages/ours.pth").write_text("\n".join(paths))
    return folder


if __name__ == "__main__" and not why_unavailable():
    install()
