#!/usr/bin/env bash
# Runs inside the stand-in base. Lays out CUDA 12.3 in /usr/local/cuda, as NVIDIA's image has it.
#
# PyPI has 12.3's headers, runtime and ptxas. Neither it nor conda-forge has the rest of 12.3's
# compiler, its static runtime or its stub of the driver, so those are 12.2's, from the conda prefix
# in $1.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/wheels.sh"

home=/usr/local/cuda
target=$home/targets/x86_64-linux
mkdir -p "$target/lib"
cp -a "$1"/{bin,nvvm} "$home"
cp "$1"/targets/x86_64-linux/lib/lib{cudadevrt,cudart_static,culibos}.a "$target/lib"
ln -s targets/x86_64-linux/include "$home/include"
ln -s targets/x86_64-linux/lib "$home/lib64"
ln -s ../../nvvm "$target/nvvm"

for wheel in nvcc-cu12==12.3.107 runtime-cu12==12.3.101 cccl-cu12==12.3.101.post1; do
    fetch "${wheel%%-*}" "nvidia-cuda-$wheel"
    cp -r "${wheel%%-*}"/nvidia/cuda_*/include "$target"
done
install nvcc/nvidia/cuda_nvcc/bin/ptxas "$home/bin"
cp runtime/nvidia/cuda_runtime/lib/libcudart.so.12 "$target/lib"
ln -s libcudart.so.12 "$target/lib/libcudart.so"

# SOK includes all of these, and links two. cuSPARSE needs nvJitLink.
for wheel in cublas-cu12==12.3.4.1 nvml-dev-cu12==12.3.101 curand-cu12==10.3.4.107 \
    cusparse-cu12==12.2.0.103 nvjitlink-cu12==12.3.101; do
    fetch "${wheel%%-*}" "nvidia-$wheel"
    cp -r "${wheel%%-*}"/nvidia/*/include "$target"
done
for library in {curand,cusparse,nvjitlink}/nvidia/*/lib/*.so.*; do
    name=${library##*/}
    mv "$library" "$target/lib"
    ln -s "$name" "$target/lib/${name%.*}"
done

install -D -t "$target/lib/stubs" "$1"/targets/x86_64-linux/lib/stubs/libcuda.so
# For the cell that imports SOK, which needs a library with the driver's name.
install -D "$target/lib/stubs/libcuda.so" /opt/driver-stub/libcuda.so.1

echo "$target/lib" >/etc/ld.so.conf.d/cuda.conf
ldconfig
