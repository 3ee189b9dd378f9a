x-common: &common
  network_mode: none
  shm_size: 1.5g
  cap_add: [SYS_PTRACE]
x-args: &args
  NUMBER: 3.10
  OCTAL: 010
  FLAG: true
  WORD: yes
  NOTHING:
  FROM_SHELL:

services:
  anchored-base:
    <<: *common
    profiles: [nightly]
    build:
      context: ./docker
      dockerfile: Dockerfile.cpu
      args:
        <<: *args
        OWN: "3.10"
    labels: [harness.experimental=true]
  merged:
    extends: anchored-base
    cap_add: [IPC_LOCK]
    build:
      args: [OWN=replaced, "SPACED=a = b", BOTH]
  cleared:
    extends: {service: anchored-base}
    profiles: !reset []
    cap_add: !override [NET_RAW]
    build:
      args: !override {ONLY: this}
  from-another-file:
    extends: {file: other/base.yml, service: far}
    environment:
      FAR: overridden
  interpolated:
    image: "busybox:${TAG:-latest}"
    env_file:
      - other/variables.env
      - {path: absent.env, required: false}
    environment:
      - PLAIN=$FROM_FILE and ${BOTH}
      - NESTED=${UNSET:-${EMPTY:-${QUOTED}}}
      - KEPT_EMPTY=${EMPTY-unused}
      - ALTERNATE=${FROM_SHELL:+set}
      - DOLLAR=$$HOME
      - ESCAPES=${ESCAPED} ${LITERAL} ${MULTILINE}
