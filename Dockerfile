# Packs a built binary: run `cargo build --release` first, or let `cargo xtask image` do both.
# The base is any Debian or Ubuntu whose glibc is no older than the builder's.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# Both iptables variants, since the host decides which is right, and modprobe.
RUN apt-get update -qq \
    && apt-get install -qq -y --no-install-recommends iptables kmod \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && ln -s shunt /usr/local/bin/kube-proxy

ARG BINARY=target/release/shunt
COPY ${BINARY} /usr/local/bin/shunt
# A binary that this base cannot run fails the build, not the rollout.
RUN ["/usr/local/bin/kube-proxy", "--version"]
ENTRYPOINT ["/usr/local/bin/shunt"]
