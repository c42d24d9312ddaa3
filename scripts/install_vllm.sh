#!/usr/bin/env bash
# Install vLLM in an environment of its own, for `make test-engines`: install_vllm.sh FOLDER
#
# With an NVIDIA GPU this is the ordinary `pip install vllm`. The makers publish no CPU kernels on
# PyPI, so elsewhere (x86-64 Linux, AVX2, g++ 12) a few are compiled from their source. That is
# enough for the tests' tiny models, whose heads have 64 channels, and for little else.
set -euo pipefail

VLLM=0.30.0
TORCH=2.13.0
KERNELS=(activation cpu_attn cpu_fused_moe layernorm pos_encoding spec_decode_utils utils torch_bindings)
# Operators whose sources are left out, because they need oneDNN or a newer compiler.
LEFT_OUT='dnn|int8_quant|delta_rule|gdn|4bit|mla_decode|conv1d|selective_state|mamba'

"${PYTHON:-python3}" -m venv "${1:?give the folder for the environment}"
python="$(cd "$1" && pwd)/bin/python"
install() { "$python" -m pip install --quiet --no-compile "$@"; }

if nvidia-smi --list-gpus >/dev/null 2>&1; then
    install "vllm==$VLLM"
    exit
fi

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"

install --upgrade pip
install "torch==$TORCH" 'setuptools>=77' setuptools_rust setuptools_scm wheel
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$VLLM "$python" -m pip download --quiet \
    --no-deps --no-binary vllm --no-build-isolation "vllm==$VLLM"
tar --extract --strip-components 1 --file "vllm-$VLLM.tar.gz"
# The wheel's own requirements are those for CUDA.
install "torch==$TORCH" transformers==5.27.1 numba==0.65.0 --requirement requirements/common.txt
install --no-deps "vllm==$VLLM"

cd csrc/cpu
"$python" - "$LEFT_OUT" <<'PYTHON'
import re
import sys
from pathlib import Path


def edit(name, pattern, replacement):
    text, count = re.subn(pattern, replacement, Path(name).read_text())
    if not count:
        sys.exit(f"{name} has changed: nothing matches {pattern}")
    Path(name).write_text(text)


dispatch = "generate_cpu_attn_dispatch.py"
edit(dispatch, r"(?m)^(HEAD_DIMS_32 =).*", r"\1 [64]")
edit(dispatch, r"(?m)^(HEAD_DIMS_16 =).*", r"\1 []")
edit(dispatch, r"(include_fp8=)fp8", r"\1False")
edit("torch_bindings.cpp", rf'ops\.(?:def|impl)\(\s*"\w*(?:{sys.argv[1]})[^;]*;', "")
PYTHON
"$python" generate_cpu_attn_dispatch.py

ask() { "$python" -c "import sysconfig; print(sysconfig.get_path('$1'))"; }
packages="$(ask platlib)"
torch="$packages/torch"
# vLLM looks for its kernels under a name that depends on the processor.
library=_C_AVX2
grep -q avx512f /proc/cpuinfo && library=_C_AVX512
grep -q avx512_bf16 /proc/cpuinfo && library=_C

printf '#include "%s.cpp"\n' "${KERNELS[@]}" >kernels.cpp
g++ kernels.cpp -o "$packages/vllm/$library.abi3.so" \
    -std=c++20 -O2 -w -shared -fPIC -fopenmp -mavx2 -mf16c \
    -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED \
    -I.. -I"$(ask include)" -I"$torch/include" -I"$torch/include/torch/csrc/api/include" \
    -L"$torch/lib" -Wl,-rpath,"$torch/lib" -lc10 -ltorch -ltorch_cpu
