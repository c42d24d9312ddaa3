#!/usr/bin/env bash
# Install Tinker's cookbook, for `make test-cookbook`: install_cookbook.sh FOLDER
#
# It gets an environment of its own, which takes torch and the SDK from that of PYTHON.
set -euo pipefail

folder="${1:?give the folder for the environment}"
python="${PYTHON:-python3}"
site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'

"$python" -m venv --without-pip "$folder"
"$python" -c "$site_packages" > "$("$folder/bin/python" -c "$site_packages")/base.pth"
"$folder/bin/python" -m pip install --quiet --no-compile tinker-cookbook==0.8.1 pylatexenc
