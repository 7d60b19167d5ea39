"""Sets up a virtual environment for `make`. It keeps the machine's torch and Triton, and avoids needless CUDA."""

import argparse
import hashlib
import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CPU_TORCH = "torch==2.13.0+cpu"
NVRTC = ("cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.0.*")
DEV_EXTRAS = ("dev", "transformers")


class Environment:
    def __init__(self, folder: Path, is_dev: bool) -> None:
        # Compiling all of torch and transformers takes longer than installing them, and the tests import a fraction.
        self.options = ["--quiet", "--disable-pip-version-check"]
        self.options += ["--no-compile"] * (is_dev and not sys.dont_write_bytecode)
        self.python = str(folder / "bin" / "python")
        if not (folder / "bin" / "pip").exists():
            print(f"Creating {folder}", flush=True)
            venv.create(folder, with_pip=True, symlinks=True)
        is_outside = Path(sys.prefix).resolve() != folder.resolve()
        if is_outside and any(importlib.util.find_spec(name) for name in ("torch", "triton")):
            # --system-site-packages would miss them where they are in another virtual environment.
            folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
            lines = "".join(f"import site; site.addsitedir({name!r})\n" for name in folders)
            Path(self.ask("import sysconfig; print(sysconfig.get_path('purelib'))"), "machine.pth").write_text(lines)

    def ask(self, code: str) -> str:
        return subprocess.run([self.python, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def has(self, module: str) -> bool:
        return self.ask(f"import importlib.util as u; print(bool(u.find_spec({module!r})))") == "True"

    def install(self, *arguments: str, may_fail: bool = False) -> bool:
        print("pip install", *arguments, flush=True)
        command = [self.python, "-m", "pip", "install", *self.options, *arguments]
        return subprocess.run(command, check=not may_fail, capture_output=may_fail).returncode == 0


def install_torch(environment: Environment) -> None:
    has_nvidia_gpu = os.path.exists("/dev/nvidiactl") or (shutil.which("nvidia-smi") and os.path.exists("/dev/dxg"))
    if os.path.exists("/dev/kfd") and not has_nvidia_gpu:
        print("To use an AMD or Hygon GPU, install the vendor's torch, delete .venv and run make again.")
    if sys.platform == "linux" and not has_nvidia_gpu:  # PyPI's build would bring gigabytes of CUDA.
        for source in ([], ["--extra-index-url", "https://download.pytorch.org/whl/cpu"]):
            if environment.install(CPU_TORCH, *source, may_fail=True):
                return
        print("No CPU build of torch could be had; taking the default one.")
    environment.install("torch>=2.10")


def set_up(environment: Environment, is_dev: bool) -> None:
    if not environment.has("torch"):
        install_torch(environment)
    version, hip, has_gpu = environment.ask(
        "import warnings; warnings.simplefilter('ignore'); import torch;"
        "print(torch.__version__, torch.version.hip, torch.cuda.is_available())"
    ).split()[-3:]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 10):
        sys.exit(f"kernel-hal needs torch 2.10 or later, and will not replace the installed {version}.")
    if (is_dev or has_gpu == "True") and sys.platform == "linux" and hip == "None" and not environment.has("triton"):
        environment.install("--no-deps", "triton>=3.6")
    if is_dev and sys.platform == "linux" and not environment.has("cuda"):  # torch's CUDA builds bring their own.
        environment.install(*NVRTC)

    # Without dependencies, or pip might "repair" a vendor's torch by installing PyPI's Triton over its own.
    environment.install("--no-deps", "--editable", str(ROOT))
    if is_dev:  # transformers loads a quantised checkpoint only with it, and it asks for torch.
        environment.install("--no-deps", "accelerate>=1.15,<2")
    wanted = ["numpy"]  # torch warns at every import without it.
    for line in environment.ask(
        "import importlib.metadata as m; print(*m.requires('kernel-hal'), sep='\\n')"
    ).splitlines():
        requirement, _, marker = line.partition(";")
        is_for_dev = any(extra in marker for extra in DEV_EXTRAS)
        if not requirement.startswith("torch") and (not marker or (is_dev and is_for_dev)):
            wanted.append(requirement.strip())
    environment.install(*wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dev", action="store_true", help="also what the tests and linters need")
    arguments = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036  # This script runs before pip can check.
        sys.exit("kernel-hal needs Python 3.10 or later; choose one with `make PYTHON=python3.12 ...`.")
    state = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = arguments.folder / "set-up-for"
    if stamp.exists() and stamp.read_text() in (f"{state} True", f"{state} {arguments.dev}"):
        return
    try:
        set_up(Environment(arguments.folder, arguments.dev), arguments.dev)
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed at: {' '.join(error.cmd)}")
    stamp.write_text(f"{state} {arguments.dev}")


if __name__ == "__main__":
    main()
