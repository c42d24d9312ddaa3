#!/usr/bin/env bash
# Install conda-forge's CPU build of llama.cpp, for `make test-llama-cpp`: install_llama_cpp.sh FOLDER
set -euo pipefail

folder="${1:?give the folder for the environment}"
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "This needs micromamba, mamba or conda on the PATH." >&2
    exit 1
}
"$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    "llama.cpp=${LLAMA_CPP_BUILD:-9222}=cpu*"
