# The image of both JobSets. It has not been built. From the repository's root:
#
#   docker build -f launch/kubernetes/Dockerfile --build-arg EXTRAS=tpu -t IMAGE .
#
# constraints.txt is for Python 3.11. JAX's extras bring CUDA and libtpu; the node has the driver.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap tini \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cuda12
COPY pyproject.toml constraints.txt README.md /src/
COPY configs /src/configs
COPY jaxagents /src/jaxagents
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[$EXTRAS]"
COPY launch/kubernetes/when-ready.sh /usr/local/bin/

ENV PYTHONUNBUFFERED=1
# After its save, the trainer ends itself with SIGTERM. Process 1 would be immune to that.
ENTRYPOINT ["tini", "--"]
CMD ["jaxagents", "--help"]
