#!/usr/bin/env bash
# Runs inside a stand-in base. Makes a local apt source like NVIDIA's, with the versions in NCCL
# (oldest first), CUDNN and CUDNN9.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/wheels.sh"

source_folder=/opt/nvidia-apt
libraries=usr/lib/x86_64-linux-gnu
# shellcheck disable=SC2153
cuda=${CUDNN#*+cuda}
suffix=cu${cuda%.*}
mkdir -p "$source_folder"

# package NAME VERSION [DEPENDS] packs the folder NAME.
package() {
    mkdir "$1/DEBIAN"
    printf 'Package: %s\nVersion: %s\nArchitecture: amd64\nMaintainer: harness\nDescription: stand-in\n%s' \
        "$1" "$2" "${3:+Depends: $3$'\n'}" >"$1/DEBIAN/control"
    echo 'activate-noawait ldconfig' >"$1/DEBIAN/triggers"
    dpkg-deb -Znone --build "$1" "$source_folder" >/dev/null
    rm -r "$1"
}

for version in $NCCL; do
    fetch "nccl-$version" "nvidia-nccl-$suffix==${version%%-*}"
    install -D -t "libnccl2/$libraries" "nccl-$version"/nvidia/nccl/lib/libnccl.so.2
    package libnccl2 "$version"
    install -D -t libnccl-dev/usr/include "nccl-$version"/nvidia/nccl/include/*.h
    mkdir -p "libnccl-dev/$libraries"
    ln -s libnccl.so.2 "libnccl-dev/$libraries/libnccl.so"
    package libnccl-dev "$version" "libnccl2 (= $version)"
done

fetch cudnn "nvidia-cudnn-$suffix==${CUDNN%%-*}"
mkdir -p "libcudnn8/$libraries"
mv cudnn/nvidia/cudnn/lib/*.so.8 "libcudnn8/$libraries"
package libcudnn8 "$CUDNN"
install -D -t libcudnn8-dev/usr/include cudnn/nvidia/cudnn/include/*.h
package libcudnn8-dev "$CUDNN" "libcudnn8 (= $CUDNN)"

# The empty packages are there to be chosen by mistake: another CUDA's, and a later version.
if [[ -n ${CUDNN9:-} ]]; then
    fetch cudnn9 "nvidia-cudnn-$suffix==${CUDNN9%%-*}"
    ours=cuda-${cuda%.*}
    mkdir -p "libcudnn9-$ours/$libraries" libcudnn9-cuda-11
    mv cudnn9/nvidia/cudnn/lib/*.so.9 "libcudnn9-$ours/$libraries"
    install -D -t "libcudnn9-headers-$ours/usr/include" cudnn9/nvidia/cudnn/include/*.h
    package libcudnn9-cuda-11 "$CUDNN9"
    for release in "$CUDNN9" 9.99.0.0-1; do
        mkdir -p libcudnn9{,-headers,-dev}-"$ours"
        package "libcudnn9-$ours" "$release"
        package "libcudnn9-headers-$ours" "$release" "libcudnn9-$ours (= $release)"
        package "libcudnn9-dev-$ours" "$release" "libcudnn9-headers-$ours (= $release)"
    done
fi

# For the cell that has another cuDNN planted under its pin.
if [[ -n ${PLANTED_CUDNN:-} ]]; then
    fetch other "nvidia-cudnn-$suffix==$PLANTED_CUDNN"
    mv other/nvidia/cudnn/lib /opt/planted
fi

cd "$source_folder"
dpkg-scanpackages --multiversion . >Packages
echo "deb [trusted=yes] file:$source_folder ./" >/etc/apt/sources.list.d/nvidia.list
apt-get update -qq
# As in NVIDIA's image, NCCL is installed and held, here at a later version than the cell pins.
apt-get install -qq "libnccl2=$version" "libnccl-dev=$version" >/dev/null
apt-mark hold libnccl2 libnccl-dev
