# shellcheck shell=bash
# Helpers for install-stack.sh and install-package.sh. Never `set -x`: the variables hold secrets.

say() { printf 'install-stack: %s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

is_pinned() { [[ -n ${1:-} && $1 != None ]]; }

# Prints the values of the named build args that ask for something, one a line.
pins() {
    local arg
    for arg in "$@"; do
        if is_pinned "${!arg:-}"; then printf '%s\n' "${!arg}"; fi
    done
}

# The normalised name of the distribution in a requirement.
distribution_of() {
    local name=${1%%[^A-Za-z0-9._-]*}
    name=${name,,}
    printf '%s\n' "${name//[._]/-}"
}

require_virtualenv() {
    [[ -x ${VIRTUAL_ENV:-}/bin/python ]] || die "no virtualenv is active. Run 'uv venv' and activate it."
    [[ -n ${HARNESS_CACHE:-} ]] || die "HARNESS_CACHE is not set. Name a folder for compiled wheels."
    command -v uv >/dev/null || die "uv is not on PATH."
}

# Applies the build secrets, where there are any, to this process only.
load_network_settings() {
    local bundle=/run/secrets/ca-bundle indexes=/run/secrets/package-indexes
    if [[ -s $bundle ]]; then
        export SSL_CERT_FILE=$bundle PIP_CERT=$bundle REQUESTS_CA_BUNDLE=$bundle GIT_SSL_CAINFO=$bundle
    fi
    if [[ -s $indexes ]]; then
        # Bash would quote a faulty line, password and all.
        # shellcheck source=/dev/null
        source "$indexes" >/dev/null 2>&1 ||
            die "the package-indexes secret is not a list of 'export NAME=value' lines."
    fi
    # Neither tool reads the other's variables, and a mirror is usually configured for only one.
    local uv_index=${UV_DEFAULT_INDEX:-${UV_INDEX_URL:-}}
    if [[ -z $uv_index && -n ${PIP_INDEX_URL:-} ]]; then
        export UV_DEFAULT_INDEX=$PIP_INDEX_URL
    elif [[ -n $uv_index && -z ${PIP_INDEX_URL:-} ]]; then
        export PIP_INDEX_URL=$uv_index
    fi
}

# --no-config: the settings of whatever project holds the working directory are not the cell's.
uv_pip() { uv pip "$1" --no-config --python "$VIRTUAL_ENV/bin/python" "${@:2}"; }

installed_versions() { uv_pip list --quiet --format freeze; }

# Installs more without moving anything that is already there.
add_packages() {
    installed_versions >"$scratch/installed.txt"
    uv_pip install --constraint "$scratch/installed.txt" "$@"
}

# The same, whichever TensorFlow the package declares. TFRA's declared ranges are wrong, and a
# mismatch is for the tests to report.
add_packages_for_any_tensorflow() {
    printf '%s; sys_platform == "never"\n' tensorflow tensorflow-cpu tensorflow-gpu >"$scratch/drop.txt"
    add_packages --override "$scratch/drop.txt" "$@"
}

# Saves every rank from compiling on import. Asking uv for what is there already only compiles.
compile_bytecode() { uv_pip install --quiet --compile-bytecode --no-deps pytest; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
