# The target `light` serves signals and tables. `full`, the default, adds torch and every file form.
# For CUDA or Jetson, give a base that has Python 3.11 or later with torch and torchvision in it.
ARG BASE=python:3.11-slim
FROM ${BASE} AS base
# torch asks for a user name, and compose may give a user that the image does not know.
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 USER=fedsift
RUN useradd --uid 10001 --home-dir /state --create-home fedsift
WORKDIR /state
ENTRYPOINT ["fedsift"]
# Dependencies are installed first, so that a change to the code does not install them again.
ARG LIST="import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')"
COPY light/pyproject.toml /opt/fedsift/light/
RUN python3 -c "$LIST" </opt/fedsift/light/pyproject.toml | python3 -m pip install -r /dev/stdin

FROM base AS light
COPY . /opt/fedsift
RUN python3 -m pip install --no-deps /opt/fedsift/light && chmod -R a+rX /opt/fedsift
ENV HOME=/state
USER 10001

FROM base AS full
# The CPU builds, for amd64 and arm64. A base that has torch already keeps its own.
RUN python3 -m pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
ARG LIST="import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')"
COPY pyproject.toml /opt/fedsift/
RUN python3 -c "$LIST" </opt/fedsift/pyproject.toml | python3 -m pip install -r /dev/stdin
COPY . /opt/fedsift
RUN python3 -m pip install --no-deps /opt/fedsift && chmod -R a+rX /opt/fedsift
ENV HOME=/state
USER 10001
