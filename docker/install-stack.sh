#!/usr/bin/env bash
# Installs a cell's stack into the active virtualenv. Build args arrive as environment variables.
#
#   install-stack.sh            the whole stack, as the venv runtime does
#   install-stack.sh STAGE...   one layer of an image
#
# docs/reference/matrix.md describes the build args and the stages.
set -euo pipefail
shopt -s inherit_errexit

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source-path=SCRIPTDIR
source "$here/common.sh"
# shellcheck source-path=SCRIPTDIR
source "$here/horovod.sh"
# shellcheck source-path=SCRIPTDIR
source "$here/image.sh"

# One resolution for the frameworks and the tools, so that the frameworks' caps hold.
stage_tensorflow() {
    require_virtualenv
    local wanted folder
    mapfile -t wanted < <(pins TENSORFLOW_PACKAGE KERAS_PACKAGE PYTORCH_PACKAGE NUMPY_PACKAGE)
    case ${MPI_KIND:-None} in
    OpenMPI) wanted+=(--requirement "$here/requirements-openmpi.txt") ;;
    MPICH) wanted+=(--requirement "$here/requirements-mpich.txt") ;;
    None) ;;
    *) die "MPI_KIND is '$MPI_KIND'. Use OpenMPI, MPICH, or None for Gloo or torchrun." ;;
    esac
    if is_pinned "${TENSORFLOW_PACKAGE:-}" || ! is_pinned "${PYTORCH_PACKAGE:-}"; then
        wanted+=(--requirement "$here/requirements-horovod.txt")
    fi
    # The index has only PyTorch's CUDA build, of 3 GB, so many machines keep another in a folder.
    for folder in ${PYTORCH_PACKAGE:+${PIP_FIND_LINKS:-}}; do
        if [[ -d $folder ]]; then wanted+=(--find-links "$folder"); fi
    done
    uv_pip install --compile-bytecode --requirement "$here/requirements.txt" "${wanted[@]}"
    if [[ ${MPI_KIND:-} == OpenMPI ]]; then configure_openmpi; fi
}

configure_openmpi() {
    local site_packages
    site_packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    # Without this, MPI_Init aborts in a process that mpirun did not start.
    echo 'import os, sys; os.environ.setdefault("OPAL_PREFIX", sys.prefix)' >"$site_packages/opal-prefix.pth"
}

stage_horovod() {
    require_virtualenv
    install_pinned_horovod
}

# What Horovod's compile does not depend on.
stage_libraries() {
    require_virtualenv
    local wanted
    read -r -d '' -a wanted <<<"$(pins EXTRA_REQUIREMENTS)" || true
    if is_pinned "${TF_KERAS_PACKAGE:-}"; then wanted+=("$TF_KERAS_PACKAGE"); fi
    if ((${#wanted[@]})); then add_packages "${wanted[@]}"; fi
    if is_pinned "${TFRA_PACKAGE:-}"; then add_packages_for_any_tensorflow "$TFRA_PACKAGE"; fi
    compile_bytecode
    install_package_hook
}

# The hook gets its own copy of these scripts, since a cell outlives the checkout that built it.
install_package_hook() {
    local home=$VIRTUAL_ENV/share/harness
    install -D -t "$home" "$here"/{install-package.sh,common.sh,horovod.sh,horovod.cmake}
    ln -sfr "$home/install-package.sh" "$VIRTUAL_ENV/bin/harness-install-package"
}

load_network_settings
(($#)) || set -- tensorflow horovod libraries
for stage in "$@"; do
    declare -F "stage_$stage" >/dev/null ||
        die "no stage '$stage'. The stages are: $(compgen -A function stage_ | cut -d_ -f2 | xargs)."
    started=$SECONDS
    "stage_$stage"
    say "$stage: done in $((SECONDS - started)) s"
done
