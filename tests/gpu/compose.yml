# Cells for `make check-gpu`. They run with --runtime host, so nothing is built.
services:
  host:
    image: unused
    gpus: all

  wrong-pin:
    gpus: all
    build:
      context: .
      args:
        CUDNN_VERSION: 7.0.5
        PYTORCH_PACKAGE: torch==0.4.1
