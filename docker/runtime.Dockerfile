# docker build -f docker/runtime.Dockerfile --build-arg FOR=cuda -t omnistage-runtime:0.2.0-cuda .

# The target hardware: cpu, cuda, cuda12 or ascend.
ARG FOR=cpu
# Overrides the base image. It needs apt-get, python3 (3.11 or newer) and pip.
ARG BASE

FROM ${BASE:-python:3.11-slim} AS for-cpu
ENV DEFAULT_TORCH_BACKEND=cpu

# torch's wheels include CUDA, and the node provides the driver. GKE mounts the driver in
# /usr/local/nvidia.
FROM ${BASE:-python:3.11-slim} AS for-cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# CUDA 13 needs driver 580 or newer. This build runs on drivers from 525, but not on Blackwell.
FROM for-cuda AS for-cuda12
ENV DEFAULT_TORCH_BACKEND=cu126

# The versions of CANN, torch and torch-npu must match. CANN's compiler also imports attrs,
# decorator, psutil and scipy.
FROM ${BASE:-quay.io/ascend/cann:9.0.0-910b-ubuntu22.04-py3.11} AS for-ascend
ARG TORCH="torch==2.10.0 torch-npu==2.10.0"
ENV DEFAULT_TORCH_BACKEND=cpu OWN_TORCH="${TORCH} attrs decorator psutil scipy"

FROM for-${FOR} AS dependencies
USER root
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PYTHONUNBUFFERED=1

# Ascend's collective library, HCCL, fails for a user that has no passwd entry.
RUN (getent group 65532 || groupadd --gid 65532 omnistage) \
    && (getent passwd 65532 || useradd --no-log-init -u 65532 -g 65532 -d /tmp -M omnistage)

# The piper engine needs espeak-ng. torch.compile and Triton need a C++ compiler.
ARG PACKAGES="espeak-ng g++"
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=transformers,speech,diffusers
# Where PyTorch's index is out of reach, set the first to nothing, and the second to a folder or a
# page that has the wheel of torch.
ARG TORCH_BACKEND=${DEFAULT_TORCH_BACKEND}
ARG UV_FIND_LINKS
COPY pyproject.toml constraints.txt docker/dependencies.sh /src/
RUN sh /src/dependencies.sh --extra="storage,tracing${EXTRAS:+,$EXTRAS}"

# Install the code last, without its source tree, so that a code change makes one small layer.
FROM dependencies AS code
COPY . /src
RUN python3 -m pip install --no-deps --root /installed /src

FROM dependencies
COPY --from=code /installed /

USER 65532:65532
CMD ["python3", "-m", "omnistage_runtime"]
