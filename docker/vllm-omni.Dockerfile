# docker build -f docker/vllm-omni.Dockerfile -t omnistage-vllm-omni:0.2.0-cuda .

# The target hardware: cuda or ascend.
ARG FOR=cuda
# Overrides the base image. It needs vLLM, python3 (3.11 or newer) and pip.
ARG BASE

FROM ${BASE:-vllm/vllm-omni:v0.30.0} AS for-cuda
FROM ${BASE:-quay.io/ascend/vllm-omni:v0.30.0} AS for-ascend

FROM for-${FOR}
USER root
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PYTHONUNBUFFERED=1

# Ascend's collective library, HCCL, fails for a user that has no passwd entry.
RUN (getent group 65532 || groupadd --gid 65532 omnistage) \
    && (getent passwd 65532 || useradd --no-log-init -u 65532 -g 65532 -d /tmp -M omnistage)

# Install the project without its code first, to get the dependencies that the vendor's image lacks.
# unmoved.py fails the build if that changes any of the vendor's packages.
COPY pyproject.toml docker/unmoved.py /src/
RUN touch /src/README.md && python3 /src/unmoved.py python3 -m pip install '/src[storage,tracing]'

# Copy the code last, so that a code change rebuilds only small layers.
COPY . /src
RUN python3 /src/unmoved.py python3 -m pip install --no-deps --force-reinstall /src

USER 65532:65532
ENTRYPOINT []
CMD ["python3", "-m", "omnistage_runtime"]
