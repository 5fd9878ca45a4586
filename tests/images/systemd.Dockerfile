# A host that boots with systemd.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && apt-get install -y --no-install-recommends systemd
CMD ["/lib/systemd/systemd"]
