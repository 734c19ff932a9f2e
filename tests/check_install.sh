#!/usr/bin/env bash
# Installs raytuner outside the checkout, from a wheel and from a git URL of HEAD, and runs a job with each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m build --wheel --outdir "$work/dist" "$checkout" >/dev/null
cd "$work"
cp "$checkout/tests/stub_trainer.py" .
echo '{"powers": {"mbs": 1}}' >script.json

check() {
    local bin=$work/venv/bin
    "$bin/python" -c 'import raytuner, sys; sys.exit(not raytuner.__file__.startswith(sys.prefix))'
    "$bin/raytuner" --version
    "$bin/raytuner" plan paddle-customize | grep "4 valid candidates"
    "$bin/python" -m raytuner.run paddle-customize --cpu --out "$1" --set metric_cfg.name=tps \
        -- "$bin/python" stub_trainer.py script.json --mbs '{micro_batch_size}' | grep "Best layout: .*mbs4"
    test -s "$1/report.html"
}

# A new environment has only the declared dependencies, so one that is missing shows here.
python -m venv --without-pip venv
# Many training images still have NumPy 1, beside which the newest pyarrow cannot be imported.
pip --python venv install --quiet --no-compile dist/*.whl 'numpy<2'
# Python compiles only what it imports. Ray starts too slowly if each of its processes must do that.
unset PYTHONDONTWRITEBYTECODE
check from-wheel
pip --python venv uninstall --quiet --yes raytuner
pip --python venv install --quiet "git+file://$checkout"
check from-git
