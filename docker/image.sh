# shellcheck shell=bash disable=SC2154
# The stages that only an image has: what the venv runtime takes from its host. Needs common.sh,
# which sets $scratch.

UV_REQUIREMENT=uv==0.13.15

apt_install() {
    local options=(--yes --quiet -o Acquire::Retries=3)
    if [[ -n ${SSL_CERT_FILE:-} ]]; then options+=(-o "Acquire::https::CaInfo=$SSL_CERT_FILE"); fi
    apt-get "${options[@]}" update
    DEBIAN_FRONTEND=noninteractive apt-get "${options[@]}" install --no-install-recommends "$@"
    apt-get clean
    rm -rf /var/lib/apt/lists/*
}

# NVIDIA's images hold their own versions of these packages, which may be newer than the pin.
apt_replace() { apt_install --allow-downgrades --allow-change-held-packages "$@"; }

stage_system() {
    local extra
    read -r -a extra <<<"${SYSTEM_PACKAGES:-}"
    apt_install ca-certificates g++ git make python3 python3-dev python3-pip "${extra[@]}"
    python3 -m pip install --quiet --no-cache-dir --target "$scratch/uv" "$UV_REQUIREMENT"
    install "$scratch/uv/bin/uv" /usr/local/bin/uv
}

# Takes the base image's Python when it is the right one. Otherwise uv downloads one.
stage_python() {
    is_pinned "${PYTHON_VERSION:-}" || die "PYTHON_VERSION is not set."
    UV_PYTHON_INSTALL_DIR=/opt/python uv venv --no-config --python "$PYTHON_VERSION" "$VIRTUAL_ENV"
}

stage_nccl() {
    is_pinned "${NCCL_VERSION_OVERRIDE:-}" || return 0
    apt_replace "libnccl2=$NCCL_VERSION_OVERRIDE" "libnccl-dev=$NCCL_VERSION_OVERRIDE"
}
