#!/bin/sh
# Sets up Grid Engine's master and ssh's keys on the lab's login node. Arguments: the compute hosts.
# grid.py defines start_master.
set -eu
umask 022
export SGE_ROOT=/var/lib/gridengine SGE_CELL=default
tools=/usr/lib/gridengine defaults=/usr/share/gridengine spool=/opt/lab/spool
common=$SGE_ROOT/$SGE_CELL/common
ln -s /opt/vclust/bin/vclust /usr/local/bin/vclust
grep -q ^sge_qmaster /etc/services || printf 'sge_qmaster 6444/tcp\nsge_execd 6445/tcp\n' >>/etc/services

mkdir -p $common $spool/qmaster/job_scripts $spool/database $spool/execd
sed -e 's|^admin_user.*|admin_user none|' -e "s|^spooling_params.*|spooling_params $spool/database|" \
    -e "s|/var/spool/gridengine|$spool|" $defaults/default-bootstrap >$common/bootstrap
echo login >$common/act_qmaster
cd $spool
sed -e "s|/var/spool/gridengine|$spool|" -e 's|^mailer.*|mailer /bin/true|' \
    -e 's|^load_report_time.*|load_report_time 00:00:02|' \
    $defaults/default-configuration >configuration
$tools/spoolinit berkeleydb libspoolb $spool/database init
$tools/spooldefaults configuration configuration
$tools/spooldefaults complexes $defaults/util/resources/centry
$tools/spooldefaults usersets $defaults/util/resources/usersets
$tools/spooldefaults managers root
start_master

# change LISTING-OPTION LOADING-OPTION SETTING...
change() {
    $tools/qconf "$1" >object
    option=$2
    shift 2
    for setting; do sed -i "s|^${setting%% *} .*|$setting|" object; done
    $tools/qconf "$option" object
}
change -ssconf -Msconf 'schedule_interval 0:0:1' 'flush_submit_sec 1' 'flush_finish_sec 1' \
    'job_load_adjustments NONE'
for environment in 'spread $round_robin' 'pairs 2'; do
    printf '%s\n' "pe_name ${environment% *}" "allocation_rule ${environment#* }" 'slots 99' \
        'user_lists NONE' 'xuser_lists NONE' 'start_proc_args NONE' 'stop_proc_args NONE' \
        'control_slaves TRUE' 'job_is_first_task FALSE' 'urgency_slots min' \
        'accounting_summary TRUE' 'qsort_args NONE' >object
    $tools/qconf -Ap object
done
# As at many sites, only the login node may submit.
$tools/qconf -as login
for host; do $tools/qconf -ah "$host"; done
for queue in main other; do
    change -sq -Aq "qname $queue" "hostlist $*" 'slots 8' 'pe_list spread pairs' \
        'load_thresholds NONE' "seq_no ${#queue}"
done

grep -q ^sshd: /etc/passwd || echo 'sshd:x:61000:61000::/run/sshd:/bin/false' >>/etc/passwd
rm -rf /etc/ssh
mkdir /etc/ssh /home/alice/.ssh
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/host_key
echo "host-* $(cat /etc/ssh/host_key.pub)" >/etc/ssh/ssh_known_hosts
printf '%s\n' 'HostKey /etc/ssh/host_key' 'UsePAM no' 'PidFile none' 'KexAlgorithms curve25519-sha256' \
    >/etc/ssh/sshd_config
echo 'alice:*:::::::' >>/etc/shadow
ssh-keygen -q -t ed25519 -N '' -f /home/alice/.ssh/id_ed25519
cp /home/alice/.ssh/id_ed25519.pub /home/alice/.ssh/authorized_keys
chown -R alice: /home/alice/.ssh
