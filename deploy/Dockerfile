# One image for servers and workers, with the MMoE example as its train.py. From the repository:
#     docker build --file deploy/Dockerfile --tag fleetps .
FROM python:3.12-bookworm AS build
COPY . /source
RUN python -m venv /opt/venv \
    && FLEETPS_CUDA=0 /opt/venv/bin/pip install --no-cache-dir '/source[examples,parquet,s3]'

FROM python:3.12-slim-bookworm
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN useradd --uid 1000 --create-home fleetps
USER 1000
WORKDIR /app
COPY examples/mmoe /app
