#!/usr/bin/env bash
# Installs the station into a new virtual environment that sees the system's OpenCV and TensorRT.
# Usage: [PYTHON=python3] deploy/install.sh DIRECTORY
set -euo pipefail

target=${1:?Name the directory to install into, such as /opt/edge-inspect}
root=$(dirname "$0")/..

# pip builds inside the source directory, so it gets a copy: the checkout may be read-only.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
sed -n 's/^!//p' "$root/.dockerignore" | while read -r name; do cp -R "$root/$name" "$copy"; done

"${PYTHON:-python3}" -m venv --system-site-packages "$target"
# A venv starts with the system's pip, which on JetPack 6 dates from 2022.
"$target/bin/python" -m pip install --upgrade pip
# The newest release of a library may have no wheel for Python 3.10, and take long to compile.
"$target/bin/python" -m pip install --prefer-binary \
    --constraint "$root/constraints.txt" "${copy}[jetson]"
