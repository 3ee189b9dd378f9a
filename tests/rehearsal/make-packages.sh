#!/usr/bin/env bash
# Runs inside the stand-in base. Makes a local apt source like NVIDIA's.
set -euo pipefail

if [[ -s /run/secrets/ca-bundle ]]; then export PIP_CERT=/run/secrets/ca-bundle; fi
# shellcheck source=/dev/null
if [[ -s /run/secrets/package-indexes ]]; then source /run/secrets/package-indexes; fi
source_folder=/opt/nvidia-apt
libraries=usr/lib/x86_64-linux-gnu
mkdir -p "$source_folder"
work=$(mktemp -d)
cd "$work"

fetch() { python3 -m pip install --quiet --no-cache-dir --no-deps --target "$1" "$2"; }

# package NAME VERSION [DEPENDS] packs the folder NAME.
package() {
    mkdir "$1/DEBIAN"
    printf 'Package: %s\nVersion: %s\nArchitecture: amd64\nMaintainer: harness\nDescription: stand-in\n%s' \
        "$1" "$2" "${3:+Depends: $3$'\n'}" >"$1/DEBIAN/control"
    echo 'activate-noawait ldconfig' >"$1/DEBIAN/triggers"
    dpkg-deb -Znone --build "$1" "$source_folder" >/dev/null
    rm -r "$1"
}

for version in 2.15.5 2.16.5; do
    fetch "nccl-$version" "nvidia-nccl-cu11==$version"
    install -D -t "libnccl2/$libraries" "nccl-$version"/nvidia/nccl/lib/libnccl.so.2
    package libnccl2 "$version-1+cuda11.8"
    install -D -t libnccl-dev/usr/include "nccl-$version"/nvidia/nccl/include/*.h
    mkdir -p "libnccl-dev/$libraries"
    ln -s libnccl.so.2 "libnccl-dev/$libraries/libnccl.so"
    package libnccl-dev "$version-1+cuda11.8" "libnccl2 (= $version-1+cuda11.8)"
done

fetch cudnn nvidia-cudnn-cu11==8.6.0.163
mkdir -p "libcudnn8/$libraries"
mv cudnn/nvidia/cudnn/lib/*.so.8 "libcudnn8/$libraries"
package libcudnn8 8.6.0.163-1+cuda11.8

# For the cell that has another cuDNN planted under its pin.
fetch other nvidia-cudnn-cu11==8.5.0.96
mv other/nvidia/cudnn/lib /opt/planted

cd "$source_folder"
rm -r "$work"
dpkg-scanpackages --multiversion . >Packages
echo "deb [trusted=yes] file:$source_folder ./" >/etc/apt/sources.list.d/nvidia.list
apt-get update -qq
# As in NVIDIA's image, NCCL is installed and held, here at a later version than the cell pins.
apt-get install -qq libnccl2=2.16.5-1+cuda11.8 libnccl-dev=2.16.5-1+cuda11.8 >/dev/null
apt-mark hold libnccl2 libnccl-dev
