# Shared settings. Source this file; it starts nothing.
RIG=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
ROOT=${MILEPOST_RIG_ROOT:-${TMPDIR:-/tmp}/milepost-rig}
export MILEPOST_RIG_ROOT=$ROOT
TOOLS=$ROOT/tools IMAGES=$ROOT/images STATE=$ROOT/state
NS=${MILEPOST_RIG_NS:-milepost}     # prefix of the network namespaces and cgroups
NET=10.77.0 API_IP=10.77.0.1   # these exist only inside our own namespaces
SERVICE_CIDR=10.96.0.0/16 POD_NET=10.244
export PATH=$TOOLS/bin:$TOOLS/helm/bin:$TOOLS/k8s/bin:$TOOLS/deb/usr/bin:$PATH
export KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/kubecache
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm
S3_ENDPOINT=http://$API_IP:9000 S3_USER=milepost S3_PASSWORD=milepost-test
export GOGC=400   # the cluster's programs have memory to spare, and no CPU
export AWS_EC2_METADATA_DISABLED=true

in_cp() { nsenter --net="/run/netns/$NS-cp" "$@"; }
k() { in_cp kubectl "$@"; }
h() { in_cp helm "$@"; }
# Each host (cp, n1, n2...) is one PID namespace; this prints the id of its init.
init_pid() { local p; p=$(cat "$STATE/$1/pid") && pgrep -P "$p"; }
in_host() { local p; p=$(init_pid "$1") && shift && nsenter -t "$p" -m -n -p -u -C "$@"; }
wait_for() { # SECONDS COMMAND...
  local end=$((SECONDS + $1)); shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { echo "timed out: $*" >&2; return 1; }
    sleep 0.3
  done
}
# Our cgroup for host $1 in each v1 hierarchy: always BELOW the caller's own
# cgroup, so that whatever limits the caller has still cover every pod.
cgroup_dirs() {
  local _ ctl path
  while IFS=: read -r _ ctl path; do
    if [[ -n $ctl ]]; then echo "/sys/fs/cgroup/${ctl#name=}${path%/}/$NS-$1"; fi
  done </proc/self/cgroup
}
