services:
  far:
    build: .
    environment: {FAR: base, NEAR: "${FROM_FILE}"}
