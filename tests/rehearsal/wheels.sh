# shellcheck shell=bash
# Unpacks NVIDIA's wheels while a stand-in base is built.

if [[ -s /run/secrets/ca-bundle ]]; then export PIP_CERT=/run/secrets/ca-bundle; fi
# shellcheck source=/dev/null
if [[ -s /run/secrets/package-indexes ]]; then source /run/secrets/package-indexes; fi
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work" || exit

# fetch FOLDER REQUIREMENT
fetch() { python3 -m pip install --quiet --no-cache-dir --no-compile --no-deps --target "$1" "$2"; }
