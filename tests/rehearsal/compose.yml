services:
  stand-in-cuda11:
    profiles: [base]
    build:
      context: .
      dockerfile: Dockerfile.cuda11
      args:
        BASE_IMAGE: ${HARNESS_CPU_BASE:-debian:bookworm-slim}

  stand-in-cuda12:
    extends: stand-in-cuda11
    build:
      dockerfile: Dockerfile.cuda12

  # The shipped cells. HARNESS_GPU_REPOSITORY holds the stand-ins, which have Debian's Python.
  cuda11:
    extends: { file: ../../docker-compose.test.yml, service: gpu-cuda11.8-cudnn8.6-tf2.13 }
    build:
      args:
        PYTHON_VERSION: "3.11"

  cuda12:
    extends: { file: ../../docker-compose.test.yml, service: gpu-cuda12.3-cudnn8.9-tf2.15 }
    build:
      args:
        PYTHON_VERSION: "3.11"

  # One architecture of the four, to shorten the compile.
  sok:
    extends: { file: ../../docker-compose.test.yml, service: gpu-cuda12.3-tf2.15-sok }
    labels:
      harness.suites: sok-import
    build:
      args:
        PYTHON_VERSION: "3.11"
        SOK_COMPILE_GPU_SM: "80"
    environment:
      LD_LIBRARY_PATH: /opt/driver-stub

  # Horovod 0.28.1 is older than every TensorFlow that takes cuDNN 9.
  cudnn9:
    extends: { file: ../../docker-compose.test.yml, service: gpu-base }
    labels:
      harness.suites: tensorflow-import
    build:
      args:
        CUDA_DOCKER_VERSION: 12.3.2-devel-ubuntu22.04
        CUDNN_VERSION: 9.3.0.75-1
        PYTHON_VERSION: "3.11"
        TENSORFLOW_PACKAGE: tensorflow==2.18.1
        HOROVOD_PACKAGE: None
        HOROVOD_BUILD_FLAGS: None
        MPI_KIND: None

  torch:
    extends: { file: ../../docker-compose.test.yml, service: gpu-cuda12.8-torch2.9 }

  planted:
    extends: cuda11
    environment:
      LD_LIBRARY_PATH: /opt/planted

  without-cudnn:
    extends: cuda11
    build:
      args:
        CUDNN_VERSION: None
