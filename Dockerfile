# BASE is any image with Python 3.11 or later and its venv module. CUDA comes from NVIDIA's wheels,
# and the driver from the host, so the base needs neither.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# 12 runs on NVIDIA drivers from 525, and 13 on drivers from 580.
ARG CUDA=12
ARG EXTRAS=bfloat16,cloud,cluster,compress,formats,plot,ros
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN case "${CUDA}" in 12 | 13) ;; *) echo "CUDA must be 12 or 13, not '${CUDA}'." >&2; exit 1 ;; esac \
    && python3 -m venv /venv
COPY pyproject.toml README.md voxtool-switch.pth /source/
COPY voxtool /source/voxtool
RUN /venv/bin/pip install "/source[cuda${CUDA}${EXTRAS:+,${EXTRAS}}]" \
    && /venv/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /venv /venv
# `--user` may name anyone, who then has no home and no entry in /etc/passwd.
RUN install --directory --mode 1777 /data /cache
ENV PATH=/venv/bin:${PATH} \
    HOME=/tmp \
    XDG_CACHE_HOME=/cache \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["voxtool"]
CMD ["--help"]
