# docker build -f docker/operator.Dockerfile -t omnistage-operator:0.2.0 .

# Any image with python3 (3.11 or newer) and pip.
ARG BASE=python:3.11-slim
FROM ${BASE}
USER root
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PYTHONUNBUFFERED=1

COPY pyproject.toml constraints.txt docker/dependencies.sh /src/
RUN sh /src/dependencies.sh --extra=operator

# Copy the code last, so that a code change rebuilds only small layers.
COPY . /src
RUN python3 -m pip install --no-deps /src

USER 65532:65532
CMD ["python3", "-m", "omnistage_operator"]
