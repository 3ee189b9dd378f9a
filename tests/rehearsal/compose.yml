services:
  stand-in:
    build:
      context: .
      args:
        BASE_IMAGE: ${HARNESS_CPU_BASE:-debian:bookworm-slim}

  # The shipped cell. HARNESS_GPU_BASE names the stand-in, which has Debian's Python.
  as-pinned:
    extends: { file: ../../docker-compose.test.yml, service: gpu-cuda11.8-cudnn8.6-tf2.13 }
    build:
      args:
        PYTHON_VERSION: "3.11"
    # Only NCCL on real GPUs needs it, and an engine in a sandbox may not grant it.
    ulimits: !reset {}

  planted:
    extends: as-pinned
    environment:
      LD_LIBRARY_PATH: /opt/planted

  without-cudnn:
    extends: as-pinned
    profiles: [rebuild]
    build:
      args:
        CUDNN_VERSION: None
