# From the repository's root:
#   docker build -f infra/deploy/Dockerfile --target light -t tokenbus:light .   every stage but the executor
#   docker build -f infra/deploy/Dockerfile --target full -t tokenbus:full .     every stage, and `serve`
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The lists of requirements seldom change, so the layers that install them outlast a change to the code.
FROM base AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source \
    && pip install --no-deps /wheel/*.whl \
    && tokenbus requirements --extra otel --light > /light.txt \
    && tokenbus requirements --extra otel > /full.txt

FROM base AS shared
# The kernel withholds signals from a first process that has no handler for them yet, so that is tini.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*
# A volume that is mounted on the cache takes that folder's owner.
RUN useradd --uid 10001 --user-group --create-home tokenbus \
    && install -d -o tokenbus -g tokenbus /home/tokenbus/.cache
RUN --mount=from=build,source=/light.txt,target=/light.txt pip install -r /light.txt 'nats-py[nkeys]'
ENV TOKENBUS_HOST=0.0.0.0 PYTHONUNBUFFERED=1
WORKDIR /home/tokenbus
EXPOSE 8000
ENTRYPOINT ["tini", "--", "tokenbus"]

FROM shared AS light
RUN --mount=from=build,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001
CMD ["stage", "gateway"]

FROM shared AS full
# Triton's launchers and the CPU's kernels need a C compiler.
# CUDA's libraries come with torch, and the driver from the host.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev nats-server \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/full.txt,target=/full.txt pip install -r /full.txt torch==2.13.0
RUN --mount=from=build,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
# Where some clusters mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Triton's default, ~/.triton, is on the read-only root.
ENV TRITON_HOME=/home/tokenbus/.cache
USER 10001:10001
CMD ["serve"]
