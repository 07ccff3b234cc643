#!/bin/bash
# install.sh basic | cluster : put the tests' programs under $TOOLS. Nothing is installed on the machine.
set -euo pipefail
. "$(dirname "$0")/env.sh"
mkdir -p "$TOOLS"/{bin,debs,deb}
fetch() { local dir=$TOOLS/$1; shift; "${PYTHON:-python3}" "$RIG/fetch.py" "$dir" "$@"; }
fetch s3 minio-server
fetch helm kubernetes-helm
[[ $1 == cluster ]] || exit 0

fetch k8s kubernetes-{server,node,client}=1.34.3 etcd runc
fetch dns coredns
fetch buildah buildah
[[ ! -e $TOOLS/bin/buildah ]] || exit 0
apt-get update -qq
(cd "$TOOLS/debs" && apt-get download -qq containerd containernetworking-plugins busybox-static \
  iptables libip4tc2 libip6tc2 libxtables12 libnfnetlink0 libnetfilter-conntrack3 \
  nftables libnftables1 libnftnl11 netavark mmdebstrap 2>/dev/null)
for deb in "$TOOLS"/debs/*.deb; do dpkg -x "$deb" "$TOOLS/deb"; done
lib=$TOOLS/deb/usr/lib/$(uname -m)-linux-gnu
wrap() { # NAME COMMAND...: run an unpacked program with its unpacked libraries
  local name=$1; shift
  printf '#!/bin/sh\nLD_LIBRARY_PATH=%s XTABLES_LIBDIR=%s/xtables exec %s "$@"\n' "$lib" "$lib" "$*" >"$TOOLS/bin/$name"
  chmod +x "$TOOLS/bin/$name"
}
for n in ip{,6}tables{,-save,-restore}; do wrap "$n" "$TOOLS/deb/usr/sbin/xtables-nft-multi" "$n"; done
wrap nft "$TOOLS/deb/usr/sbin/nft"
ln -sf "$TOOLS/buildah/bin/buildah" "$TOOLS/bin/buildah"
