#!/usr/bin/env bash
# Installs what the suite needs and runs all of it. REDIS_SERVER and CHROMIUM name other programs.
set -euo pipefail
cd "$(dirname "$0")/.."
. tests/tools.sh

need cc build-essential gcc
need "${REDIS_SERVER:-redis-server}" redis-server redis
need "${CHROMIUM:-chromium}" chromium
need curl curl
need faketime faketime libfaketime
need lua5.4 lua5.4 lua@5.4
need haproxy haproxy
need nginx nginx
need nutcracker nutcracker twemproxy
need openssl openssl
need pgbouncer pgbouncer
need_postgres
need sqlite3 sqlite3 sqlite
need_node_packages examples/react
tests/build-workers.sh

cargo test --locked -- --include-ignored
cargo test --locked -p tidegate-redis -p tidegate-vercel-kv --test without_tls
npm test --prefix examples/react
node --test tests/node/admin.test.js
tests/check-packages.sh
