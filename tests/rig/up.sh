#!/bin/bash
# up.sh [NODES=2] : a control plane and real nodes, in namespaces with no route out.
set -euo pipefail
. "$(dirname "$0")/env.sh"
nodes=$(seq 1 "${1:-2}") P=$STATE/pki
[[ ! -e $STATE ]] || { echo "$STATE exists: run down.sh first" >&2; exit 1; }
mkdir -p "$STATE"
# The nodes unpack 4 GB of images. On a disk, writing those and deleting them again can take minutes.
if (($(awk '/^MemAvailable/ {print $2}' /proc/meminfo) > 14 * 1024 * 1024)); then
  mount -t tmpfs -o size=10g tmpfs "$STATE"
fi
mkdir "$P" && chmod 700 "$STATE"

newkey=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7)
openssl req -x509 "${newkey[@]}" -subj /CN=test-ca -keyout "$P/ca.key" -out "$P/ca.crt" 2>/dev/null
openssl ecparam -name prime256v1 -genkey -noout -out "$P/sa.key"
cert() { # NAME SUBJECT [FLAGS...]
  openssl req -x509 "${newkey[@]}" -CA "$P/ca.crt" -CAkey "$P/ca.key" -subj "$2" \
    -addext basicConstraints=CA:FALSE "${@:3}" -keyout "$P/$1.key" -out "$P/$1.crt" 2>/dev/null
}
user() { # NAME SUBJECT
  cert "$1" "$2"
  cat >"$STATE/$1.conf" <<END
apiVersion: v1
kind: Config
current-context: default
clusters: [{name: default, cluster: {server: "https://$API_IP:6443", certificate-authority: $P/ca.crt}}]
users: [{name: default, user: {client-certificate: $P/$1.crt, client-key: $P/$1.key}}]
contexts: [{name: default, context: {cluster: default, user: default}}]
END
  chmod 600 "$STATE/$1.conf"
}
cert apiserver /CN=apiserver -addext \
  "subjectAltName=IP:$API_IP,IP:${SERVICE_CIDR%.0/*}.1,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
user admin /O=system:masters/CN=admin
user controller-manager /CN=system:kube-controller-manager
user scheduler /CN=system:kube-scheduler
user proxy /CN=system:kube-proxy

cp=$NS-cp
ip netns add "$cp"
ip -n "$cp" link set lo up
ip -n "$cp" link add br0 up type bridge
ip -n "$cp" addr add $API_IP/24 dev br0
"$RIG/node.sh" start cp
for i in $nodes; do
  ns=$NS-n$i
  user "n$i" "/O=system:nodes/CN=system:node:n$i"
  ip netns add "$ns"
  ip -n "$cp" link add "n$i" master br0 up type veth peer name eth0 netns "$ns"
  ip -n "$ns" link set lo up
  ip -n "$ns" link set eth0 up
  ip -n "$ns" addr add "$NET.1$i/24" dev eth0
  ip -n "$ns" route add $SERVICE_CIDR dev eth0   # no default route, so Service IPs need one
  ip -n "$cp" route add "$POD_NET.$i.0/24" via "$NET.1$i"
  for j in $nodes; do ((i == j)) || ip -n "$ns" route add "$POD_NET.$j.0/24" via "$NET.1$j"; done
  "$RIG/node.sh" start "n$i"
done
wait_for 60 k get --raw /readyz;            echo "apiserver ready: ${SECONDS}s"
wait_for 60 k get serviceaccount default;   echo "controllers ready: ${SECONDS}s"
for i in $nodes; do
  wait_for 90 k wait --for=condition=Ready "node/n$i" --timeout=60s
done
echo "nodes ready: ${SECONDS}s"
