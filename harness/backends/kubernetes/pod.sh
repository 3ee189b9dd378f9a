# shellcheck shell=sh
# A pod's first program, after the image's entrypoint. It sets the variables that depend on the
# node, and then becomes the node server. What it prints before it exits is the job's reason.
#   sh -c SCRIPT pod.sh SPARE_HOME GPUS IS_PRIVILEGED CUDA_CACHE PROGRAM...
spare_home=$1 gpus=$2 is_privileged=$3 cuda_cache=$4
shift 4

die() {
    echo "$*" >&2
    exit 1
}

# The image may know nothing of the user that the pod runs as.
if [ ! -w "${HOME:-}" ]; then
    mkdir -p "$spare_home" && export HOME="$spare_home"
fi
id -un >/dev/null 2>&1 || export USER="${USER:-harness}"

# NVIDIA's device plugin names a pod's GPUs in this variable, or in the folder that it points to.
given=${NVIDIA_VISIBLE_DEVICES:-}
if [ -d "$given" ]; then given=$(cd "$given" && echo * | tr ' ' ,); fi
# A pod has only its own GPUs, numbered from 0, unless it is privileged.
CUDA_VISIBLE_DEVICES=$(seq -s , 0 $((gpus - 1)))
case $gpus/$is_privileged/$given in
0/*) CUDA_VISIBLE_DEVICES= ;;
*/*/GPU-* | */*/MIG-*) CUDA_VISIBLE_DEVICES=$given ;;
*/yes/[0-9]*)
    CUDA_VISIBLE_DEVICES=$given
    export CUDA_DEVICE_ORDER=PCI_BUS_ID
    ;;
*/yes/*)
    present=$(find /dev/ -maxdepth 1 -name 'nvidia[0-9]*' | wc -l)
    [ "$present" -le "$gpus" ] ||
        die "A privileged pod sees all $present GPUs of its node, and this cluster does not say" \
            "which are its own. Take 'privileged' out, or ask for all of them"
    ;;
esac
export CUDA_VISIBLE_DEVICES

# GKE mounts the driver here, and leaves it to the image to look.
if [ "$gpus" != 0 ] && [ -d /usr/local/nvidia/lib64 ]; then
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"
    export PATH="$PATH:/usr/local/nvidia/bin"
fi

if [ -n "$cuda_cache" ] && [ -z "${CUDA_CACHE_PATH:-}" ]; then
    # Each user has a folder, since CUDA keeps its files private.
    CUDA_CACHE_PATH=$cuda_cache/$(id -u)
    export CUDA_CACHE_PATH
    mkdir -p "$CUDA_CACHE_PATH" 2>/dev/null
    [ -w "$CUDA_CACHE_PATH" ] ||
        die "User $(id -u) cannot write to the volume in 'cuda_cache_claim'. Open it to all users," \
            "or set securityContext.fsGroup in 'pod_template_patch'"
fi

exec "$@"
