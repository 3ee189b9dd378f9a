# Stands in for nvidia/cuda:11.8.0-devel where no image can be pulled: Debian's real CUDA 11.8,
# and NVIDIA's real cuDNN and NCCL from PyPI, as apt packages under NVIDIA's names and versions.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

RUN find /etc/apt -type f \( -name '*.list' -o -name '*.sources' \) \
        -exec sed -i -E 's/ main$/ main contrib non-free/' {} + \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        ca-certificates dpkg-dev g++-11 nvidia-cuda-toolkit python3-pip >/dev/null \
    && apt-get clean

COPY make-packages.sh /
RUN --mount=type=secret,id=ca-bundle --mount=type=secret,id=package-indexes bash /make-packages.sh

# CUDA 11.8 needs GCC 11. PyPI's NCCL has no static library, which Horovod would link by default.
ENV CC=gcc-11 CXX=g++-11 CUDAHOSTCXX=g++-11 HOROVOD_NCCL_LINK=SHARED NVIDIA_VISIBLE_DEVICES=all
