"""Jobs on several hosts: network namespaces, each with a real sshd. The launcher is on host0."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from spawning import ANNOUNCE, COMMLIB, DEADLINE, eventually, python, state_of
from ssh_jobs import SshCluster

from commlib.runtime.protocol import WINDOW
from tools.sshd import Servers

STUBBORN = f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {ANNOUNCE}; time.sleep(100)"


def answers(job):
    return [json.loads(line.partition(" ")[2]) for line in job.finish().lines]


def test_uneven_slots_reduce_and_know_their_places(site):
    (site.spawn.folder / "hosts").write_bytes(b"\xef\xbb\xbfhost1 slots=2\r\nhost0\r\nhost2:5\r\n")
    code = """
    import json, socket, commlib
    names = "RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE".split()
    place = [int(os.environ["HOROVOD_" + name]) for name in names]
    with commlib.init() as comm:
        assert place[:4] == [comm.rank, comm.size, comm.local_rank, comm.local_size]
        master = os.environ["MASTER_ADDR"]
        print(json.dumps([socket.gethostname(), place, sum(comm.allgather_object(rank)), master]))
    """
    job = site.run("-np 5 --hostfile hosts -p 2222", code)
    assert answers(job) == [
        ["host1", [0, 5, 0, 2, 0, 3], 10, "10.77.0.2"],
        ["host1", [1, 5, 1, 2, 0, 2], 10, "10.77.0.2"],
        ["host0", [2, 5, 0, 1, 1, 3], 10, "10.77.0.2"],
        ["host2", [3, 5, 0, 2, 2, 3], 10, "10.77.0.2"],
        ["host2", [4, 5, 1, 2, 1, 2], 10, "10.77.0.2"],
    ]
    assert job.err == ""


@pytest.mark.usefixtures("ssh_cluster")  # For its reason to skip.
def test_ipv6_hosts_that_all_have_one_container_bridge(new_cluster, spawn):
    cluster = new_cluster(2, ipv6=True, interfaces=["eth0", "ens5"])
    for host in cluster.hosts:
        host.ip("link add br0 type bridge", "address add 172.17.0.1/16 dev br0", "link set br0 up")
    code = "print(join(Settings.load()).address, os.environ['MASTER_ADDR'])"
    with Servers(cluster.hosts) as servers:
        job = SshCluster(cluster, servers, spawn).run("-H [fd77::1]:1,fd77::2", code).finish()
    assert job.lines == ["[0] fd77::1 fd77::1", "[1] fd77::2 fd77::1"]


def test_what_a_remote_rank_gets(site):
    awkward = "a b 'c' \"d\" $HOME `id` \\ !\n*é\udcff"
    words = [awkward, "", "-n", "--", "$(touch pwned)"]
    sent = ["COMMLIB_X", "NCCL_X", "UCX_X", "HOROVOD_X", "ASKED", "WANDB_KEY", "PYTHONPATH"]
    env = dict.fromkeys([*sent, "PRIVATE"], awkward) | {"BY_ACTIVATION": f"{sys.prefix}/share"}
    (site.spawn.folder / "queue.py").write_text("raise SystemExit('the agent imported this')")
    (site.servers.home / ".bashrc").write_text("echo noise; echo noise >&2; PATH=/nowhere")
    code = """if True:
        import json, os, sys
        print(json.dumps([sys.argv[1:], os.getcwd(), sys.prefix, dict(os.environ)]))
    """
    flags = ["-H", "root@host1", "-x", "ASKED", "-x", "WANDB_*", "-x", f"SET={awkward}"]
    try:
        command = [Path(sys.executable).name, "-P", "-c", code, *words]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        launcher = [sys.executable, "-P", "-m", "commlib", "run"]
        job = site.start([*launcher, *flags, *command], env | {"PATH": path})
        [[argv, folder, prefix, got]] = answers(job)
    finally:
        (site.servers.home / ".bashrc").unlink()
    assert (argv, folder, prefix) == (words, str(site.spawn.folder), sys.prefix)
    assert {name: got.get(name) for name in env} == env | {"PRIVATE": None}
    assert (got["SET"], got["HOME"], job.err) == (awkward, str(site.servers.home), "")


def test_ports_are_confined_and_the_secret_is_on_no_command_line(site):
    code = f"""
    import commlib
    with commlib.init() as comm:
        comm.barrier()
        print(os.environ["MASTER_PORT"], os.environ["COMMLIB_SECRET"])
        {ANNOUNCE}
        wait_for("done")
        comm.barrier()
    """
    job = site.run("-H localhost,host1", code, env={"COMMLIB_PORTS": "20000-20007"})
    site.spawn.pids(2)
    eventually(lambda: len(job.lines) == 2)
    ports = set()
    for host in site.hosts:
        ports |= set(map(int, re.findall(r":(\d+) ", host.run("ss", "-Hltn")))) - {22, 2222}
    lines = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in site.servers.leftovers()]
    (site.spawn.folder / "done").touch()
    [(port, secret)] = {tuple(line.split()[1:]) for line in job.finish().lines}
    assert {20000} < ports < {int(port), *ports} <= set(range(20000, 20008))
    assert any(b"commlib.runtime.agent" in line for line in lines)
    assert not any(secret.encode() in line for line in lines)


def test_an_ssh_configuration_for_interactive_logins(site):
    config = site.spawn.folder / "ssh_config"
    own = "Host alias\nHostName host1\nProxyJump host2\nRequestTTY force\nRemoteCommand false\n"
    config.write_text((site.servers.folder / "ssh_config").read_text() + own)
    job = site.run(f"-H alias --ssh-command 'ssh -F {config}'", "print(os.uname().nodename)")
    assert job.finish().out == "[0] host1\n"


def test_what_a_jump_host_cannot_reach_is_explained(site):
    config = site.spawn.folder / "ssh_config"
    own = "Host host1\nPort 23\nProxyJump host2\n"
    config.write_text((site.servers.folder / "ssh_config").read_text() + own)
    assert refusal(site, f"--ssh-command 'ssh -F {config}'").endswith("Connection refused")


@pytest.fixture
def busy_port(site):
    """A port of host1 that hangs up on every caller, as an sshd past its MaxStartups does."""
    code = f"""
    import socket
    with socket.create_server(("{site.hosts[1].address}", 0)) as server:
        print(server.getsockname()[1], flush=True)
        while True:
            server.accept()[0].close()
    """
    server = site.spawn.start(site.hosts[1].command(*python(code)))
    eventually(lambda: server.out.endswith("\n"))
    yield int(server.out)
    server.kill()


def test_a_login_that_is_dropped_is_repeated(site, busy_port):
    script = f'mkdir tried 2>/dev/null && set -- -p {busy_port} "$@"; {site.servers.command} "$@"'
    env = {"COMMLIB_SSH_COMMAND": shlex.join(["sh", "-c", script, "ssh"])}
    job = site.run("-H host1", "print(os.uname().nodename)", env=env).finish()
    assert (job.out, job.err) == ("[0] host1\n", "")


def test_an_sshd_that_always_hangs_up_is_given_up(site, busy_port):
    code = f"""
    from commlib.launch import Ssh, launch
    from commlib.runtime.providers import login
    login._RETRY_PAUSES = (0, 0)
    sys.exit(launch(["true"], 1, hosts="host1", ssh=Ssh(port={busy_port})))
    """
    assert (
        "on host1: an sshd keeps hanging up" in site.start(python(code)).finish(255).last_error_line
    )


def test_input_and_output_pass_whole(site):
    data = b"".join(b"%d \xff\n" % number for number in range(WINDOW // 3))
    (site.spawn.folder / "input").write_bytes(data)
    flags = "-H host1:2 --no-tag --output-filename logs"
    code = "sys.stdout.buffer.write(sys.stdin.buffer.read()); print('bye', rank, file=sys.stderr)"
    with (site.spawn.folder / "input").open("rb") as file:
        job = site.run(flags, code, stdin=file).finish()
    assert job.raw == data == (site.spawn.folder / "logs/rank.0/stdout").read_bytes()
    assert (site.spawn.folder / "logs/rank.1/stderr").read_text() == "bye 1\n"


def test_ctrl_c_reaches_remote_ranks_even_if_nobody_reads_the_output(site):
    code = f"""
    try:
        {ANNOUNCE}
        while rank == 0:
            os.write(1, b"x" * 999 + b"\\n")
        time.sleep(100)
    except KeyboardInterrupt:
        Path(f"interrupted{{rank}}").touch()
    """
    job = site.run("-H host1:2 --grace inf", code, stdout=subprocess.PIPE)
    flooding, _ = site.spawn.pids(2)
    eventually(lambda: state_of(flooding) == "S")
    job.send_signal(signal.SIGINT)
    assert job.finish(130).last_error_line == "commlib: stopped by SIGINT"
    assert len(list(site.spawn.folder.glob("interrupted*"))) == 2


def test_ctrl_z_suspends_remote_ranks(site):
    job = site.run("-H host1", f"{ANNOUNCE}; wait_for('done')", process_group=0)
    pids = [job.pid, *site.spawn.pids(1)]
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: all(state_of(pid) == "T" for pid in pids))
    (site.spawn.folder / "done").touch()
    job.send_signal(signal.SIGCONT)
    job.finish()


@pytest.mark.parametrize(
    ("fate", "status", "words"),
    [
        ("raise KeyError('label')", 1, "exited with status 1 after KeyError: 'label'"),
        ("signal.raise_signal(signal.SIGKILL)", 137, "was killed by SIGKILL"),
    ],
)
def test_the_first_failure_is_named_with_its_host(site, fate, status, words):
    code = f"""
    import commlib
    comm = commlib.init()
    comm.barrier()
    if rank == 1:
        {fate}
    comm.barrier()
    """
    job = site.run("-H host0,host2,host1", code).finish(status)
    assert re.match(
        rf"commlib: first failure: rank 1 on host2 \(pid \d+\) {words}", job.last_error_line
    )
    assert "commlib: the ranks diverged at collective #" in job.err
    assert re.search(r"^commlib:   rank 1 +finished #1 barrier", job.err, re.MULTILINE)
    assert "left no record" not in job.err


def test_a_rank_that_had_to_be_stopped_is_named_with_its_host(site):
    job = site.run("-H host0,host1", "time.sleep(100) if rank else sys.exit(3)").finish(3)
    assert job.err.splitlines()[0] == "commlib: stopped rank 1 on host1"


def test_failures_are_ordered_whatever_the_clocks_say(site):
    shifted = ["unshare", "--time", "--monotonic", "100000", "--fork"]
    if subprocess.run([*shifted, "true"], capture_output=True, timeout=DEADLINE).returncode:
        pytest.skip("another clock needs time namespaces")
    code = f"""
    join(Settings.load()).close()
    if rank == 0:
        {ANNOUNCE}
        raise KeyError("early")
    wait_for("go")
    raise KeyError("late")
    """
    # The launcher's clock is far ahead, so the later failure has the lower reading.
    job = site.start([*shifted, *COMMLIB, "run", "-H", "host0,host1", *python(code)])
    [first] = site.spawn.pids(1)
    eventually(lambda: state_of(first) is None)
    (site.spawn.folder / "go").touch()
    assert job.finish(1).last_error_line.endswith("KeyError: 'early'")


def test_a_killed_launcher_leaves_no_rank_anywhere(site):
    job = site.run("-H host0,host1:2,host2", STUBBORN, env={"COMMLIB_HEARTBEAT_TIMEOUT": "inf"})
    pids = site.spawn.pids(4)
    job.kill()
    eventually(lambda: not any(map(state_of, pids)))


def test_a_killed_agent_takes_its_ranks_along(site):
    code = f"os.symlink(str(os.getppid()), 'pid1'); {STUBBORN}"
    job = site.run("-H host1", code)
    rank, agent = site.spawn.pids(2)
    os.kill(agent, signal.SIGKILL)
    assert re.search(
        "rank 0 on host1.* was lost: the ssh connection", job.finish(255).last_error_line
    )
    eventually(lambda: not state_of(rank))


def test_a_cut_link_ends_the_job_on_both_sides(site):
    code = f"{ANNOUNCE}; time.sleep(100)"
    job = site.run("-H host1:2", code, env={"COMMLIB_HEARTBEAT_TIMEOUT": 4})
    pids = site.spawn.pids(2)
    with site.cut_off(1):
        assert re.search("rank 0 on host1.* was lost: nothing was", job.finish(255).last_error_line)
        assert job.err.splitlines()[-2] == "commlib: also lost rank 1"
        eventually(lambda: not any(map(state_of, pids)))


def test_a_launcher_that_loses_every_host_suspects_its_own_link(site):
    code = f"{ANNOUNCE}; time.sleep(100)"
    job = site.run("-H host1,host2 --grace inf", code, env={"COMMLIB_HEARTBEAT_TIMEOUT": 4})
    site.spawn.pids(2)
    with site.cut_off(0):
        assert "the fault may be in this host's own link" in job.finish(255).err


def refusal(site, flags="", status=255, **options):
    """Return why a job on host0 and host1 does not start. No timeout would end it."""
    job = site.run(f"-H host0,host1 --start-timeout inf {flags}", "open('ran', 'w')", **options)
    words = job.finish(status).last_error_line
    assert words.startswith("commlib: cannot start ranks on host1: ")
    assert not (site.spawn.folder / "ran").exists()
    return words


def test_a_missing_interpreter(site):
    with site.without(1, Path(sys.executable).parent):
        assert f"lacks the launcher's Python, {sys.executable}" in refusal(site)


def test_a_missing_folder(site):
    with site.without(1, site.spawn.folder.parent):
        assert f"cannot enter the launcher's folder {site.spawn.folder}" in refusal(site)


@pytest.mark.parametrize(
    ("there", "message"),
    [
        ("import commlib; commlib.__version__ = '0.0.7'", "it has commlib 0.0.7, and the launcher"),
        (
            "import commlib._rpc.channel as c; c._GREETING = c._GREETING[:-1] + b'0'",
            "another build",
        ),
        ("sys.modules['commlib'] = None", "cannot import commlib there"),
    ],
)
def test_another_commlib(site, there, message):
    hook = f"import os, sys\nif os.uname().nodename == 'host1':\n    {there}"
    (site.spawn.folder / "sitecustomize.py").write_text(hook)
    assert message in refusal(site, env={"PYTHONPATH": site.spawn.folder})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("UserKnownHostsFile=/dev/null", "ssh would ask whether to trust its host key"),
        ("PubkeyAuthentication=no", "ssh would ask for a password"),
        ("Port=23", "Connection refused"),
    ],
)
def test_ssh_never_prompts(site, option, message):
    assert message in refusal(
        site, env={"COMMLIB_SSH_COMMAND": f"{site.servers.command} -o {option}"}
    )


def test_a_missing_interface(site):
    site.hosts[0].ip("link add only0 type bridge", "address add 10.78.0.1/24 dev only0")
    try:
        site.hosts[0].ip("link set only0 up")
        assert "but host1 has only" in refusal(site, "--network-interface only0")
        assert "cannot connect back to the launcher (10.78.0.1:" in refusal(
            site, "--network-interface only0,lo"
        )
    finally:
        site.hosts[0].ip("link delete only0")


def test_a_command_that_a_host_lacks(site):
    job = site.start([*COMMLIB, "run", "-H", "host1", "no-such-program"]).finish(127)
    assert job.err == (
        "commlib: cannot start ranks on host1: cannot run 'no-such-program': command not found\n"
    )


@pytest.fixture
def stuck_login(site):
    """Logging in never ends on host1, and makes the file `stuck` first."""
    stuck = site.spawn.folder / "stuck"
    script = f'test "$HOSTNAME" != host1 || {{ touch "{stuck}"; cat >/dev/null; exit; }}'
    (site.servers.home / ".bashrc").write_text(script)
    yield stuck
    (site.servers.home / ".bashrc").unlink()


@pytest.mark.usefixtures("stuck_login")
def test_a_host_that_never_starts_is_named_at_the_timeout(site):
    job = site.run("-H host0,host1 --start-timeout 0.5", "").finish(255)
    assert job.last_error_line.startswith(
        "commlib: host1 was not ready within the start timeout of 0.5 s"
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_while_hosts_start(site, stuck_login, number, status):
    job = site.run("-H host1,host2 --start-timeout inf", "")
    eventually(stuck_login.exists)
    job.send_signal(number)
    job.finish(status)


def test_a_function_runs_on_hosts(site):
    code = """
    import commlib, socket
    data = os.urandom(3_000_000)
    def work(fail):
        if fail and os.environ["RANK"] == "1":
            raise KeyError("label")
        return socket.gethostname(), data[::-1]
    results = commlib.run(work, 3, args=[False], hosts={"host1": 2, "localhost": 1})
    print([(host, got == data[::-1]) for host, got in results])
    try:
        commlib.run(work, 2, args=[True], hosts="host0,host2")
    except commlib.RankError as error:
        print(str(error)[:15], repr(error.__cause__))
    try:
        commlib.run(work, 1, hosts=["host1"], ssh=commlib.launch.Ssh(port=23))
    except CommError as error:
        print(str(error)[:27])
    """
    assert site.start(python(code)).finish().out.splitlines() == [
        "[('host1', True), ('host1', True), ('host0', True)]",
        "rank 1 on host2 KeyError('label')",
        "cannot start ranks on host1",
    ]
