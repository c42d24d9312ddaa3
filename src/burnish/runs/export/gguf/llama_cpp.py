"""The types of GGUF file, and the programs of llama.cpp that an export uses where it finds them."""

import json
import shutil
import subprocess
from pathlib import Path

from burnish.utils.errors import BurnishError, InputError

OWN_TYPES = ("f16", "bf16", "q8_0", "q4_0")
K_QUANTS = ("q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")


def require_quantizer(kind: str) -> None:
    if kind in K_QUANTS and not shutil.which("llama-quantize"):
        raise InputError(
            f"gguf: {kind} needs llama-quantize on the PATH. Install llama.cpp, with "
            f"`conda install -c conda-forge llama.cpp` say, or choose {', '.join(OWN_TYPES)}."
        )


def quantize(source: Path, target: Path, kind: str) -> None:
    _run(["llama-quantize", str(source), str(target), kind])


def tokenize(path: Path, text: str) -> list[int] | None:
    """Return llama.cpp's ids for a text, or None if it is not installed."""
    if not shutil.which("llama-tokenize"):
        return None
    options = ["--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    return json.loads(_run(["llama-tokenize", "--model", str(path), *options], text))


def _run(command: list[str], given: str = "") -> str:
    done = subprocess.run(
        command, input=given, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    if done.returncode:
        cause = " ".join(done.stderr.strip().splitlines()[-3:]) or f"status {done.returncode}"
        raise BurnishError(f"{command[0]} failed, so the export was not kept: {cause}")
    return done.stdout
