#!/usr/bin/env bash
# Builds and runs the README's example in an empty project outside the checkout: from the output of
# `cargo package`, and from a git URL. Then does the same for the example in docs/admin.md.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout="$PWD"
scratch="$(mktemp -d)"
trap '[ -z "${server:-}" ] || kill "$server"; rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$checkout/target}"

# block PAGE LANGUAGE: the page's first code block in that language.
block() { awk -v start="^\`\`\`$2" '$0 ~ start { inside = 1; next } inside && /^```/ { exit } inside' "$checkout/$1"; }

# try_example PAGE PATH EXPECTED SOURCE [MORE-TOML]: the response for PATH must match EXPECTED.
# SOURCE takes the place of the page's `git = "…"`.
try_example() {
  local port=$((30000 + RANDOM % 2000)) project="$scratch/project"
  mkdir -p "$project/src"
  block "$1" rust | sed "s/127.0.0.1:3000/127.0.0.1:$port/" >"$project/src/main.rs"
  {
    printf '[package]\nname = "newcomer"\nedition = "2024"\n[profile.dev]\ndebug = false\n'
    block "$1" toml | sed "s|git = \"[^\"]*\"|$4|"
    printf '%s\n' "${5:-}"
  } >"$project/Cargo.toml"
  rm -f "$project/Cargo.lock"
  cargo build --quiet --manifest-path "$project/Cargo.toml"
  TIDEGATE_ADMIN_PASSWORD=secret "$CARGO_TARGET_DIR/debug/newcomer" &
  server=$!
  curl -si --noproxy '*' --retry 5 --retry-connrefused --user :secret "http://127.0.0.1:$port$2" | grep -i "$3"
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
try_example README.md / '^x-ratelimit-remaining: 99' "version = \"$version\"" "$patches"
try_example docs/admin.md /_tidegate '<title>Tidegate' "version = \"$version\"" "$patches"
try_example README.md / '^x-ratelimit-remaining: 99' "git = \"file://$checkout\""
try_example docs/admin.md /_tidegate '<title>Tidegate' "git = \"file://$checkout\""
