#!/usr/bin/env bash
# harness-install-package NAME PATH
#
# Replaces one library of a built cell with the one at PATH, and moves no other pin. PATH is a
# wheel, an sdist, or a source tree that may be written to. HARNESS_PACKAGE_DIGEST is its content
# hash, and the cell's build args are in the environment.
set -euo pipefail
shopt -s inherit_errexit

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source-path=SCRIPTDIR
source "$here/common.sh"
# shellcheck source-path=SCRIPTDIR
source "$here/horovod.sh"

require_submodules() {
    local tree=$1 submodule
    [[ -f $tree/.gitmodules ]] || return 0
    while read -r submodule; do
        compgen -G "$tree/$submodule/*" >/dev/null ||
            die "the Horovod checkout lacks its submodules ($submodule is empty)." \
                "Run 'git submodule update --init --recursive' in it, or use a source release."
    done < <(sed -n 's/^[[:space:]]*path *= *//p' "$tree/.gitmodules")
}

# TFRA's setup.py packages whatever ops it finds, and succeeds with none.
require_compiled_ops() {
    [[ -n $(find -L "$1/tensorflow_recommenders_addons" -name '*.so' -print -quit 2>/dev/null) ]] ||
        die "the TFRA checkout has no compiled ops (*.so), and they need Bazel." \
            "Build TFRA's wheel, and pass that."
}

# wheel_from NAME PATH prints the path of the wheel to install.
wheel_from() {
    local name=$1 path=$2
    if [[ -f $path && $path == *.whl ]]; then
        echo "$path"
    elif [[ $name == horovod ]]; then
        [[ -n ${HARNESS_PACKAGE_DIGEST:-} ]] || die "HARNESS_PACKAGE_DIGEST is not set."
        if [[ -d $path ]]; then
            require_submodules "$path"
            # An earlier build's objects belong to another stack.
            rm -rf "$path/build"
        fi
        horovod_wheel "$path" "content $HARNESS_PACKAGE_DIGEST"
    else
        local options=()
        if [[ $name == tfra ]]; then
            if [[ -d $path ]]; then require_compiled_ops "$path"; fi
            # Its setup.py imports TensorFlow without declaring it.
            options=(--no-build-isolation)
        fi
        uv build --no-config --wheel --python "$VIRTUAL_ENV/bin/python" --out-dir "$scratch/wheel" \
            "${options[@]}" "$path" >&2
        compgen -G "$scratch/wheel/*.whl"
    fi
}

(($# == 2)) || die "usage: harness-install-package NAME PATH"
name=${1,,}
[[ -e $2 ]] || die "$2 does not exist."
path=$(realpath --no-symlinks "$2")
require_virtualenv
load_network_settings
if [[ $name == tensorflow && -e $here/replaced-horovod ]]; then
    die "Horovod compiles against TensorFlow. Give --package tensorflow before --package horovod."
fi

wheel=$(wheel_from "$name" "$path")
file=$(basename "$wheel")
replaced=("$(distribution_of "${file%%-*}")")
# The pin may be another distribution of the same files, as TFRA's "-gpu" is.
arg=${name^^}_PACKAGE
arg=${arg//[^A-Z0-9]/_}
if [[ $arg != [0-9]* ]] && is_pinned "${!arg:-}"; then replaced+=("$(distribution_of "${!arg}")"); fi
uv_pip uninstall --quiet "${replaced[@]}"

case $name in
tensorflow)
    add_packages "$wheel"
    uv_pip uninstall --quiet horovod
    install_pinned_horovod
    ;;
horovod)
    add_packages "$wheel"
    touch "$here/replaced-horovod"
    ;;
*) add_packages_for_any_tensorflow "$wheel" ;;
esac
compile_bytecode
say "$name is now $file"
