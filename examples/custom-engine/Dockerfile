ARG BASE=omnistage-runtime:0.2.0
FROM ${BASE}
COPY shout.py /engines/
ENV PYTHONPATH=/engines
