# timetravel, and a second environment with APP_PACKAGES for the graphs. See docs/operations.md.
ARG PYTHON_VERSION=3.11
FROM python:${PYTHON_VERSION}-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY timetravel timetravel
COPY templates templates
COPY static static
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt '.[apprise,mongodb,oidc]'
ARG APP_PACKAGES=""
RUN python -m venv /opt/app \
    && /opt/app/bin/pip install --no-cache-dir $APP_PACKAGES \
    langgraph langgraph-checkpoint-postgres langgraph-checkpoint-sqlite 'psycopg[binary]'

FROM python:${PYTHON_VERSION}-slim
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/app /opt/app
RUN useradd --uid 10001 --create-home timetravel && install -d -o timetravel /data /app
# Graphs run in the environment that VIRTUAL_ENV names.
ENV PATH=/opt/venv/bin:$PATH VIRTUAL_ENV=/opt/app PYTHONUNBUFFERED=1 TIMETRAVEL_HOME=/data
USER 10001
WORKDIR /app
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["timetravel"]
CMD ["serve", "--host", "0.0.0.0"]
