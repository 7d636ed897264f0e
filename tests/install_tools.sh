#!/usr/bin/env bash
# Installs the programs that the sandbox's and the report's tests run, unless they are there.
set -euo pipefail
missing=()
command -v bwrap >/dev/null || missing+=(bubblewrap)
command -v chromium >/dev/null || missing+=(chromium)
if [ ${#missing[@]} -eq 0 ]; then
  exit
fi
if ! command -v apt-get >/dev/null; then
  echo "The tests need ${missing[*]} on PATH. Install them, and run this again." >&2
  exit 1
fi
as_root() { if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi; }
as_root apt-get update --quiet
as_root apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
