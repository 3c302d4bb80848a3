# Sourced by the other scripts: each function installs one thing, unless it is there already.

cache="${XDG_CACHE_HOME:-$HOME/.cache}/tidegate"
wasm=wasm32-unknown-unknown

has() { command -v "$1" >/dev/null; }

# need PROGRAM DEBIAN-PACKAGE [HOMEBREW-PACKAGE]
need() {
  has "$1" && return
  if has apt-get; then
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
    [ -n "${apt_is_updated:-}" ] || "${as_root[@]}" apt-get update -q
    apt_is_updated=1
    "${as_root[@]}" apt-get install -qy --no-install-recommends "$2"
  elif has brew; then
    brew install "${3:-$2}"
  else
    echo "Install $1 (Debian's $2) and run this again." >&2
    exit 1
  fi
}

# Debian keeps the server's programs off the PATH.
need_postgres() { compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || need initdb postgresql; }

need_node_packages() {
  need node nodejs node
  need npm npm node
  if ! node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)'; then
    echo "Node.js 20 or later is needed, and this is $(node --version)." >&2
    exit 1
  fi
  [ "$1/node_modules" -nt "$1/package-lock.json" ] || npm ci --prefix "$1"
}

# Puts a Rust with the WebAssembly target on PATH: this one, or conda-forge's if rustup cannot add it.
use_wasm_rust() {
  [ -d "$(rustc --print target-libdir --target $wasm)" ] && return
  if [ ! -x "$cache/rust/bin/rustc" ]; then
    rustup target add $wasm && return
    if ! has micromamba; then
      echo "Rust's $wasm target is needed; install it, or micromamba, and run this again." >&2
      exit 1
    fi
    micromamba create -qy -p "$cache/rust" -c conda-forge rust=1.96 rust-std-$wasm=1.96
  fi
  # Its own folder, so that the two compilers do not rebuild each other's work.
  export PATH="$cache/rust/bin:$PATH" CARGO_TARGET_DIR="$PWD/target/wasm"
}

# Puts the oldest Rust that Cargo.toml allows on PATH: conda-forge's, or rustup's without micromamba.
use_oldest_rust() {
  local version root
  version="$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
  root="$cache/rust-$version"
  if [ -x "$root/bin/rustc" ] || has micromamba; then
    [ -x "$root/bin/rustc" ] || micromamba create -qy -p "$root" -c conda-forge rust="$version"
  elif has rustup; then
    rustup toolchain install --profile minimal --no-self-update "$version"
    root="$(rustc +"$version" --print sysroot)"
  else
    echo "Rust $version is needed; install micromamba or rustup, and run this again." >&2
    exit 1
  fi
  export PATH="$root/bin:$PATH" CARGO_TARGET_DIR="$PWD/target/oldest"
}

# need_crate PROGRAM CRATE LOCKED-CRATE: installs CRATE at the version that Cargo.lock has for
# LOCKED-CRATE, and prints the program's path.
need_crate() {
  local version root
  version="$(cargo pkgid "$3" | sed 's/.*@//')"
  root="$cache/$1-$version"
  [ -x "$root/bin/$1" ] || cargo install --debug --locked --root "$root" --bin "$1" "$2@$version" >&2
  echo "$root/bin/$1"
}
