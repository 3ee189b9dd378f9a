#!/usr/bin/env bash
# Installs the pinned cuDNN into a GPU image, and with --dev its headers too. It has a folder of its
# own so that a change here rebuilds no earlier layer.
set -euo pipefail
shopt -s inherit_errexit

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source-path=SCRIPTDIR
source "$here/../common.sh"
# shellcheck source-path=SCRIPTDIR
source "$here/../image.sh"

is_pinned "${CUDNN_VERSION:-}" || exit 0
load_network_settings

major=${CUDNN_VERSION%%.*}
package=libcudnn$major
if [[ ${1:-} == --dev ]]; then package+=-dev; fi
# From cuDNN 9, the package's name says which CUDA it is for. Before, its version did.
if ((major >= 9)); then
    # NVIDIA's images set CUDA_VERSION.
    cuda=${CUDA_VERSION:-${CUDA_DOCKER_VERSION:-}}
    [[ $cuda == [0-9]*.* ]] ||
        die "cuDNN $major has a package for each CUDA, and the base does not name its own." \
            "Set CUDA_DOCKER_VERSION."
    package+=-cuda-${cuda%%.*}
fi

# Otherwise apt would try the newest version of the parts that this package depends on, and give up.
printf 'Package: libcudnn%s*\nPin: version %s\nPin-Priority: 1001\n' "$major" "$CUDNN_VERSION" \
    >/etc/apt/preferences.d/cudnn
apt_replace "$package=$CUDNN_VERSION"
say "$package: done in $SECONDS s"
