#!/usr/bin/env bash
# install.sh PYTHON FOLDER: makes an environment in which an unchanged Megatron-LM trains on the CPU. It needs g++.
set -euo pipefail
"$1" -m venv "$2"
"$2/bin/pip" install --quiet -r "$(dirname "$0")/requirements.txt"
# The wheel is for Python 3.12. Only its data index builder is compiled, and the wheel has the source of that.
site=$("$2/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$2/bin/pip" install --quiet --no-deps --upgrade --ignore-requires-python --python-version 3.12 --target "$site" \
    megatron-core==0.21.0
read -ra includes <<<"$("$2/bin/python" -m pybind11 --includes)"
datasets=$site/megatron/core/datasets
g++ -O1 -shared -std=c++17 -fPIC "${includes[@]}" "$datasets/helpers.cpp" -o "$datasets/helpers_cpp.so"
