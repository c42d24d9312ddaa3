#!/usr/bin/env bash
# Install OpenEnv, for `make test-openenv`: install_openenv.sh FOLDER
#
# It gets an environment of its own, because it needs version 1 of mcp.
set -euo pipefail

folder="${1:?give the folder for the environment}"
"${PYTHON:-python3}" -m venv "$folder"
"$folder/bin/python" -m pip install --quiet --no-compile openenv==0.10.0
