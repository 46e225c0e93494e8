#!/bin/sh
# Puts redis-server and weed (SeaweedFS) in .tools/bin, unless they are there or on PATH. With the
# argument `kubernetes`, also what only the tests need: MinIO, and the programs for the chart.
# Installs Chromium, for the dashboard's tests, with apt.
set -eu
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
PATH="$PATH:$tools/bin"

if ! { command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null
then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        echo "Installing chromium with apt"
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
    else
        echo "The dashboard's tests need Chromium on PATH: sudo apt-get install chromium" >&2
    fi
fi

missing=""
need() { command -v "$1" >/dev/null || missing="$missing $2"; }
need redis-server redis-server
need weed seaweedfs
need jq jq
if [ "${1:-}" = kubernetes ]; then
    need helm kubernetes-helm
    need kubectl kubernetes-client
    need kube-apiserver kubernetes-server
    need etcd etcd
    need openssl openssl
    need minio minio-server
fi
[ -n "$missing" ] || exit 0

for installer in micromamba mamba conda; do
    command -v "$installer" >/dev/null || continue
    action=create
    [ -d "$tools/conda-meta" ] && action=install
    echo "Installing$missing from conda-forge into $tools"
    # shellcheck disable=SC2086 # one argument per package
    exec "$installer" "$action" --yes --quiet --prefix "$tools" \
        --override-channels --channel conda-forge $missing
done

echo "Missing:$missing. Put them on PATH, or install micromamba and run this again." >&2
exit 1
