# For CUDA or Jetson, give a base that has Python 3.11 or later with torch and torchvision in it.
ARG BASE=python:3.11-slim
FROM ${BASE}

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# The CPU builds, for amd64 and arm64. A base that has torch already keeps its own.
RUN python3 -m pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu

# Dependencies first, so that a change to the code does not install them again.
COPY pyproject.toml /opt/fedsift/
RUN python3 -c "import tomllib; print('\n'.join(tomllib.load(open('/opt/fedsift/pyproject.toml', 'rb'))['project']['dependencies']))" \
    | python3 -m pip install -r /dev/stdin
COPY . /opt/fedsift
RUN python3 -m pip install --no-deps /opt/fedsift \
    && chmod -R a+rX /opt/fedsift \
    && useradd --uid 10001 --home-dir /state --create-home fedsift

# torch asks for a user name, and compose may give a user that the image does not know.
ENV HOME=/state USER=fedsift
USER 10001
WORKDIR /state
ENTRYPOINT ["fedsift"]
