ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update -qq && apt-get install -qq --no-install-recommends python3-venv >/dev/null \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
ARG REQUIREMENTS
RUN --mount=type=secret,id=ca-bundle --mount=type=secret,id=package-indexes \
    . /run/secrets/package-indexes \
    && if [ -s /run/secrets/ca-bundle ]; then export PIP_CERT=/run/secrets/ca-bundle; fi \
    && pip install --quiet --no-cache-dir $REQUIREMENTS
