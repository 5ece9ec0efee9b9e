#!/usr/bin/env bash
# A private one-node Slurm on loopback, for tests. Needs Debian's slurm-wlm and munge.
#
#   scripts/local_slurm.sh start DIR && export SLURM_CONF=DIR/slurm.conf
#   scripts/local_slurm.sh stop DIR
#
# All its state is in DIR. It listens on SLURM_TEST_PORT (default 16817) and the next port.
set -euo pipefail
PATH=$PATH:/usr/sbin

fail() { echo "error: $*" >&2; exit 1; }

[[ $# == 2 && $1 =~ ^(start|stop)$ ]] || fail "usage: $0 start|stop DIR"
dir=$(realpath -m "$2")
export SLURM_CONF=$dir/slurm.conf

# The daemons delete their own pid files as they end, so the ids are kept apart, in NAME.started.
# A process id may have been reused, so it counts only while that process names this folder.
alive() { [[ -f $dir/$1.started ]] && grep -qsF "$dir/" "/proc/$(<"$dir/$1.started")/cmdline"; }

await() {
    for _ in {1..200}; do "$@" && return; sleep 0.2; done
    return 1
}

gone() { ! alive "$1"; }
node_idle() { [[ $(sinfo --noheader --partition=main --format=%t 2>/dev/null) == idle ]]; }
queue_empty() { [[ -z $(squeue --noheader 2>/dev/null) ]]; }

daemon() {
    setsid "$@" </dev/null &>"$dir/$1.log" &
    echo $! >"$dir/$1.started"
}

configure() {
    local port=${SLURM_TEST_PORT:-16817}
    cat >"$SLURM_CONF" <<EOF
ClusterName=hydratron-test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
# A requeued job waits until its old credential has expired, by default for two minutes.
AuthInfo=socket=$dir/munge.socket,cred_expire=10
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$host NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
EOF
}

start() {
    for program in munged slurmctld slurmd; do
        command -v $program >/dev/null || fail "$program is missing: apt-get install slurm-wlm munge"
        gone $program || fail "a cluster is running in $dir already"
    done
    # Slurm can bind to all addresses or to that of the host's name, and to no other.
    host=$(hostname -s)
    [[ $(getent ahostsv4 "$(hostname)") == 127.0.0.1\ * ]] ||
        fail "$(hostname) does not resolve to 127.0.0.1, so Slurm would listen on the network; see /etc/hosts"
    mkdir -p "$dir/state" "$dir/spool"
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
    configure
    daemon munged --foreground --force --socket="$dir/munge.socket" --key-file="$dir/munge.key" \
        --pid-file="$dir/munged.pid" --seed-file="$dir/munge.seed"
    await test -S "$dir/munge.socket" || { stop; fail "munged did not start; see $dir/munged.log"; }
    daemon slurmctld -D -c -f "$SLURM_CONF"
    daemon slurmd -D -c -f "$SLURM_CONF"
    await node_idle || { stop; fail "Slurm did not start; see the logs in $dir"; }
    echo "export SLURM_CONF=$SLURM_CONF"
}

stop() {
    if alive slurmctld && alive slurmd; then
        scancel --user="$(id -un)" || true
        await queue_empty || echo "warning: some jobs have not ended" >&2
    fi
    for program in slurmd slurmctld munged; do
        if alive $program; then
            kill "$(<"$dir/$program.started")"
            await gone $program || kill -KILL "$(<"$dir/$program.started")"
        fi
    done
}

"$1"
