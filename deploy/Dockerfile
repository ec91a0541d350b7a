# From the repository's root: docker build --file deploy/Dockerfile --tag watchgate:local .
FROM rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --release --package watchgate \
    && install -D --strip target/release/watchgate /image/usr/local/bin/watchgate
# The C libraries that it links, and the roots that an OTLP collector's certificate may chain to.
RUN cp --parents --dereference --target-directory=/image \
    $(ldd /image/usr/local/bin/watchgate | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin
# Unless this is set, glibc raises it after a large request, and then keeps freed buffers.
ENV MALLOC_MMAP_THRESHOLD_=131072
USER 65532:65532
EXPOSE 7443 9090
ENTRYPOINT ["watchgate"]
CMD ["--help"]
