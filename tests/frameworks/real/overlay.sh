#!/usr/bin/env bash
# Makes .venv-NAME, which has the packages of requirements/NAME.txt and takes all others from BASE.
set -euo pipefail
python=$1 base=$PWD/$2 name=$3
venv=$PWD/.venv-$name
"$python" -m venv "$venv"
packages=$(echo "$venv"/lib/python*/site-packages)
echo "import site; site.addsitedir('$(echo "$base"/lib/python*/site-packages)')" > "$packages/base.pth"
"$venv/bin/pip" install --quiet --no-warn-conflicts -r requirements-demo.txt -r "$(dirname "$0")/requirements/$name.txt"
for launcher in torchrun accelerate deepspeed; do
    [ -e "$venv/bin/$launcher" ] || sed "1s|.*|#!$venv/bin/python|" "$base/bin/$launcher" > "$venv/bin/$launcher"
    chmod +x "$venv/bin/$launcher"
done
if [ "$name" = axolotl ]; then
    "$venv/bin/pip" install --quiet --no-deps axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6
fi
if [ "$name" = llamafactory ]; then
    "$venv/bin/pip" install --quiet --no-deps llamafactory==0.9.5
    # It imports torchaudio even for text, and that has no build for this torch. An empty module stands in for it.
    touch "$packages/torchaudio.py"
fi
