# One image for every role. From the repository's root: docker build -f deploy/Dockerfile -t tokenbook:0.1.0 .
FROM python:3.15-slim-trixie AS build
WORKDIR /src
COPY . .
# --only-binary also refuses to build a local directory, so Tokenbook's own wheel is built first.
RUN python -m pip install --no-cache-dir --only-binary :all: uv \
    && python -m uv build --python python --wheel --no-cache \
    && python -m uv venv --python python /opt/tokenbook \
    && python -m uv pip install --python /opt/tokenbook --no-cache --compile-bytecode \
        --only-binary :all: --constraint constraints.txt "$(echo dist/*.whl)[server,msk]"

FROM python:3.15-slim-trixie
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin tokenbook \
    && install --directory --owner tokenbook --group tokenbook /var/lib/tokenbook
COPY --from=build /opt/tokenbook /opt/tokenbook
ENV PATH=/opt/tokenbook/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 8710 8711 8712
ENTRYPOINT ["tokenbook"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8710"]
