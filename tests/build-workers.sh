#!/usr/bin/env bash
# Lints and builds the example Worker and the tests' Worker, for workerd to serve.
set -euo pipefail
cd "$(dirname "$0")/.."
. tests/tools.sh

need_node_packages tests/node
worker_build="$(need_crate worker-build worker-build worker)"
# With these two set, worker-build downloads nothing.
WASM_BINDGEN_BIN="$(need_crate wasm-bindgen wasm-bindgen-cli wasm-bindgen)"
export WASM_BINDGEN_BIN ESBUILD_BIN="$PWD/tests/node/node_modules/.bin/esbuild"

use_wasm_rust
cargo clippy --locked --target $wasm -p example-worker -p test-worker -- -D warnings
for package in examples/worker tests/worker; do
  (cd $package && "$worker_build" --release --no-opt)
done
