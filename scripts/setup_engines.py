"""Installs the published vLLM and SGLang, without their compiled code, into a folder for PYTHONPATH.

Run it with the virtual environment's Python. The engines then use that environment's torch, and only a process that
has the folder on its path sees them.
"""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Their libraries are built for CUDA and another torch. SGLang cannot be imported without torchvision.
PYTHON_ONLY = ("vllm==0.35.0", "sglang==1.0.1", "torchvision==0.28.0")
REQUIREMENTS = Path(__file__).with_name("engines-requirements.txt")
STAMP = "engines-set-up-for"


def pip(command: str, *arguments: str | Path) -> None:
    options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *map(str, arguments)], check=True)


def unpack_python_only(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        pip("download", "--dest", downloads, *PYTHON_ONLY)
        for path in Path(downloads).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(folder, [name for name in wheel.namelist() if ".so" not in Path(name).suffixes])
    (folder / "torchvision" / "_meta_registrations.py").write_text("")  # It describes the compiled ops.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if sys.version_info < (3, 11) or sys.platform != "linux":
        sys.exit("The engines need Linux and Python 3.11 or later; choose one with `make PYTHON=python3.12 ...`.")
    state = hashlib.sha256(sys.version.encode() + REQUIREMENTS.read_bytes() + Path(__file__).read_bytes()).hexdigest()
    stamp = folder / STAMP
    if stamp.exists():
        if stamp.read_text() == state:
            return
        shutil.rmtree(folder)
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"{folder} holds something else. Name a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text("unfinished")
    print(f"Installing {', '.join(PYTHON_ONLY)} into {folder}", flush=True)
    try:
        with ThreadPoolExecutor() as pool:
            unpacked = pool.submit(unpack_python_only, folder)
            pip("install", "--no-compile", "--target", folder, "--requirement", REQUIREMENTS)
            unpacked.result()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed at: {' '.join(error.cmd)}")
    stamp.write_text(state)


if __name__ == "__main__":
    main()
