# timetravel, and what APP_PACKAGES names for the graphs to import. See docs/operations.md.
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY timetravel timetravel
COPY templates templates
COPY static static
ARG APP_PACKAGES=""
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt \
    '.[apprise,oidc]' $APP_PACKAGES

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 10001 --create-home timetravel && install -d -o timetravel /data /app
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 TIMETRAVEL_HOME=/data
USER 10001
WORKDIR /app
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["timetravel"]
CMD ["serve", "--host", "0.0.0.0"]
