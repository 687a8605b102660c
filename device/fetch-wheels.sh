#!/bin/sh
# Download the wheels that `install.sh --wheels DIRECTORY` needs on a Pi without a network.
set -eu

directory=${1:?usage: device/fetch-wheels.sh DIRECTORY [PYTHON_VERSION: 3.11 for Bookworm, 3.13 for Trixie]}
python=${2:-3.11}

python3 -m pip wheel --quiet --no-deps --wheel-dir "$directory" "$(dirname "$0")/.."
set -- "$directory"/edgeq-*.whl
python3 -m pip download --quiet --dest "$directory" --only-binary :all: --python-version "$python" \
    --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_34_aarch64 "$1[atari]"
