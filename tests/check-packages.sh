#!/usr/bin/env bash
# Builds and runs the README's example in an empty project outside the checkout: from the output of
# `cargo package`, and from a git URL.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout="$PWD"
scratch="$(mktemp -d)"
trap '[ -z "${server:-}" ] || kill "$server"; rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$checkout/target}"

readme_block() { awk -v start="^\`\`\`$1" '$0 ~ start { inside = 1; next } inside && /^```/ { exit } inside' "$checkout/README.md"; }

# try_example SOURCE: SOURCE takes the place of the README's `git = "…"`.
try_example() {
  local port=$((30000 + RANDOM % 2000)) project="$scratch/project"
  mkdir -p "$project/src"
  readme_block rust | sed "s/127.0.0.1:3000/127.0.0.1:$port/" >"$project/src/main.rs"
  {
    printf '[package]\nname = "newcomer"\nedition = "2024"\n[profile.dev]\ndebug = false\n'
    readme_block toml | sed "s|git = \"[^\"]*\"|$1|"
    printf '%s\n' "${2:-}"
  } >"$project/Cargo.toml"
  rm -f "$project/Cargo.lock"
  cargo build --quiet --manifest-path "$project/Cargo.toml"
  "$CARGO_TARGET_DIR/debug/newcomer" &
  server=$!
  curl -si --noproxy '*' --retry 5 --retry-connrefused "http://127.0.0.1:$port/" | grep -i '^x-ratelimit-remaining: 99'
  kill "$server"
  server=
}

crates=($(ls crates))
cargo package --quiet --locked --allow-dirty --no-verify "${crates[@]/#/--package=}"
patches='[patch.crates-io]'
for crate in "${crates[@]}"; do
  version="$(cargo pkgid "$crate" | sed 's/.*[#@]//')"
  tar -xzmf "$CARGO_TARGET_DIR/package/$crate-$version.crate" -C "$scratch"
  patches+=$'\n'"$crate = { path = \"$scratch/$crate-$version\" }"
done
try_example "version = \"$version\"" "$patches"
try_example "git = \"file://$checkout\""
