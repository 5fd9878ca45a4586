# Stands in for the official Rust image, with the host's toolchain and its settings for mirrors.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY . /
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev
ENV CARGO_HOME=/usr/local/cargo
