# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t weighbridge:0.1.0 .
#   docker build -f deploy/Dockerfile --target gpu -t weighbridge:0.1.0-gpu .
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM python AS toolchain
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/weighbridge
ENV PATH=/opt/weighbridge/bin:$PATH PIP_NO_CACHE_DIR=1
COPY constraints.txt /source/

# torch comes before the source, so that its layer outlives every edit. The PIP_* arguments are
# for builds behind a mirror.
FROM toolchain AS build-cpu
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" "$(grep '^torch==' /source/constraints.txt)"
COPY . /source
RUN pip install --constraint /source/constraints.txt /source

# PyPI's torch brings the CUDA libraries and Triton. The driver comes from the node.
FROM toolchain AS build-gpu
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
RUN pip install --constraint /source/constraints.txt torch
COPY . /source
RUN pip install --constraint /source/constraints.txt '/source[gpu]'

FROM python AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home weighbridge \
    && install --directory --owner 10001 --group 10001 /data
ENV PATH=/opt/weighbridge/bin:$PATH HOME=/tmp HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /data
EXPOSE 8000
# tini reaps the subprocesses of a worker's process that was killed.
ENTRYPOINT ["tini", "--", "weighbridge"]
# The empty host is every address, of IPv4 and IPv6.
CMD ["serve", "--host="]

FROM runtime AS gpu
# Triton compiles a launcher for each kernel when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-gpu /opt/weighbridge /opt/weighbridge
# GKE mounts the driver's libraries there, and does not tell the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
USER 10001:10001

FROM runtime AS cpu
COPY --from=build-cpu /opt/weighbridge /opt/weighbridge
USER 10001:10001
