#!/usr/bin/env bash
# Installs the programs that the sandbox's and the report's tests run, unless they are there.
# Where it cannot, those tests are skipped. With JAXAGENTS_REQUIRE_TEST_TOOLS=1, as in CI, it fails.
set -euo pipefail
missing=()
command -v bwrap >/dev/null || missing+=(bubblewrap)
command -v chromium >/dev/null || missing+=(chromium)
if [ ${#missing[@]} -eq 0 ]; then
  exit
fi
as_root() { if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi; }
if command -v apt-get >/dev/null && as_root apt-get update --quiet &&
  as_root apt-get install --quiet --yes --no-install-recommends "${missing[@]}"; then
  exit
fi
if [ "${JAXAGENTS_REQUIRE_TEST_TOOLS:-}" = 1 ]; then
  echo "Cannot install ${missing[*]} with apt, and no test may be skipped for that." >&2
  exit 1
fi
echo "Cannot install ${missing[*]} with apt. Tests that need a missing program will be skipped." >&2
