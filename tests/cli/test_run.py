"""The command line of `commlib run`, and what its ranks start with."""

import json
import os
from importlib.metadata import version

import pytest
from spawning import COMMLIB, python

from commlib.cli import main


def ask_ranks(spawn, expression, *flags, **env):
    code = f"import json; print(json.dumps([rank, {expression}]))"
    job = spawn.launch(code, 2, "--no-tag", *flags, env=env).finish()
    return [value for _, value in map(json.loads, job.lines)]


def test_version(spawn):
    assert spawn.start([*COMMLIB, "--version"]).finish().out == f"commlib {version('commlib')}\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: COMMAND"),
        (["run", "true"], "give a number of ranks"),
        (["run", "-n", "2"], "give the command"),
        (["run", "-n", "0", "true"], "must be a positive integer"),
        (["run", "-n", "2", "--grace", "-1", "true"], "zero or more seconds"),
        (["run", "-n", "3", "-H", "localhost:2", "true"], "3 ranks do not fit in the 2 slots"),
        (["run", "-H=-oProxyCommand=x", "true"], "cannot start with '-'"),
        (["run", "-H", "localhost", "--hostfile", "f", "true"], "not allowed with"),
        (["run", "--hostfile", "/no/file", "true"], "cannot read the hostfile /no/file"),
        (["run", "-n", "1", "--config-file", "/no/file", "true"], "cannot read the config file"),
        (["run", "-n", "1", "-p", "70000", "true"], "port must be from 1 to 65535"),
        (["run", "-n", "1", "--ssh-command", "ssh '", "true"], "cannot split the ssh command"),
        (["run", "-n", "1", "--start-timeout", "0", "true"], "positive number of seconds"),
        (["run", "-n", "1", "-x", "a b", "true"], "not the name of a variable"),
        (["run", "-n", "1", "-x", "COMMLIB_PORTS=9", "true"], "must be a range of ports"),
        (["run", "-n", "5", "--max-np", "4", "true"], "the maximum of 4 is less than the 5"),
        (["run", "-n", "1", "--reset-limit", "4", "true"], "only an elastic job has a reset limit"),
        (["run", "--min-np", "1", "--servers", "1", "true"], "cannot have parameter servers"),
        (["run", "--min-np", "1", "--cooldown-range", "9", "1", "true"], "the smaller first"),
        (["run", "--host-discovery-script", "./none", "true"], "'./none' was not found"),
        (["run", "--host-discovery-script", __file__, "true"], "try chmod +x"),
        (["run", "--host-discovery-script", "true", "-H", "localhost", "true"], "but not both"),
    ],
)
def test_usage_errors(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


def test_a_bad_setting_is_reported_once(spawn):
    job = spawn.launch("", env={"COMMLIB_TIMEOUT": "soon"}).finish(2)
    assert job.err.count("COMMLIB_TIMEOUT must be") == 1


@pytest.mark.parametrize("flags", [["-n", "1"], ["-np", "1"], ["-n1", "--"]])
def test_arguments_reach_the_rank_as_typed(spawn, flags):
    words = ["a b", "$HOME", "'\";*", "", "-n", "5", "--", "--help", "--no", "--version"]
    job = spawn.start([*COMMLIB, "run", *flags, *python("print(sys.argv[1:])"), *words])
    assert job.finish().out == f"[0] {words}\n"


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("no-such-program", 127, "cannot run 'no-such-program': command not found"),
        ("train.py", 127, "cannot run 'train.py' by itself; try: python train.py"),
        ("./data", 126, "cannot run './data': Permission denied"),
    ],
)
def test_a_command_that_cannot_run(spawn, program, status, message):
    (spawn.folder / "train.py").touch()
    (spawn.folder / "data").touch()
    job = spawn.start([*COMMLIB, "run", "-n", "4", program], {"PATH": spawn.folder / "bin"})
    assert job.finish(status).err == f"commlib: {message}\n"


def test_ranks_know_their_place_and_share_a_new_secret(spawn):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "COMMLIB_SECRET"]
    first, second = (ask_ranks(spawn, f"[os.environ[n] for n in {names}]") for _ in range(2))
    secret = first[0][-1]
    assert first == [["0", "0", "2", "2", secret], ["1", "1", "2", "2", secret]]
    assert second[0][-1] != secret
    assert not (spawn.folder / "config").exists()


def test_flags_beat_the_config_file_which_beats_variables(spawn):
    (spawn.folder / "c.yaml").write_text(
        "controller: gloo\nstall_check: {warning_time_seconds: 7, shutdown_time_seconds: 8}"
    )
    flags = "--config-file c.yaml --stall-check-shutdown-time-seconds 0 --mpi --no-tag"
    code = "settings = Settings.load(); print(settings.stall_warning, settings.timeout)"
    job = spawn.launch(code, 1, *flags.split(), env={"COMMLIB_STALL_WARNING": 1}).finish()
    assert (job.out, job.err) == (
        "7.0 inf\n",
        "commlib: no effect with commlib: --mpi controller\n",
    )


def test_a_low_limit_on_open_files_is_raised(spawn):
    command = ["sh", "-c", 'ulimit -Sn 40 && exec "$@"', "sh", *COMMLIB, "run", "-n", "20", "echo"]
    assert len(spawn.start(command).finish().lines) == 20


def test_output_that_cannot_be_kept(spawn):
    (spawn.folder / "logs").touch()
    job = spawn.launch("", 1, "--output-filename", "logs").finish(255)
    assert job.err == "commlib: cannot write output to logs/rank.0: Not a directory\n"


def test_check_build_is_the_doctor(monkeypatch):
    monkeypatch.setattr("commlib.cli.doctor._doctor", lambda arguments: 42)
    assert main(["run", "--check-build"]) == 42


def test_master_port_is_left_free(spawn):
    job = spawn.launch("""
    import socket
    with join(Settings.load()):
        if rank == 0:
            socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
            print("bound")
    """)
    assert job.finish().out == "[0] bound\n"


def test_ranks_share_out_the_cores_unless_told_not_to(spawn):
    usable = sorted(os.sched_getaffinity(0))
    first, second = ask_ranks(spawn, "sorted(os.sched_getaffinity(0))")
    assert sorted(first + second) == (usable if len(usable) > 1 else usable * 2)
    assert ask_ranks(spawn, "sorted(os.sched_getaffinity(0))", "--no-bind") == [usable] * 2


def test_thread_counts_match_the_cores_unless_the_user_set_them(spawn):
    counts = "[os.environ.get(f'{n}_NUM_THREADS') for n in ('OMP', 'MKL', 'OPENBLAS')]"
    (omp, mkl, openblas), _ = ask_ranks(spawn, counts, MKL_NUM_THREADS=99)
    assert 1 <= int(omp) <= max(1, len(os.sched_getaffinity(0)) - 1)
    assert (mkl, openblas) == ("99", omp)
    assert ask_ranks(spawn, counts, OMP_NUM_THREADS=99) == [["99", None, None]] * 2
