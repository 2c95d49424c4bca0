"""Processes that are forked with the libraries already imported, which saves most of their start-up time."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile

from clip_distill.cli.main import main

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["preloading"])
_RANK_TIMEOUT_SECONDS = 300
CPU_PROCESS_GROUP_ENVIRONMENT = {
    "ACCELERATE_USE_CPU": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _run_and_exit(function, arguments, environment, stderr_path):
    os.environ.update(environment)  # the fork server has the environment of the test that started it
    if stderr_path:
        os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    gc.freeze()
    sys.exit(function(arguments))


def start_command(arguments, function=main, stderr_path=None, **environment):
    """Start a process whose exit status is `function(arguments)`."""
    environment = {**os.environ, **environment}
    process = FORK_SERVER.Process(target=_run_and_exit, args=(function, arguments, environment, stderr_path))
    process.start()
    return process


def run_process_group(rank_arguments, function=main, node_count=1):
    """Run `function` on each of `rank_arguments`, with the variables that `accelerate launch` sets.

    Returns the exit statuses, and the stderr of all ranks.
    """
    local_size = len(rank_arguments) // node_count
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), **CPU_PROCESS_GROUP_ENVIRONMENT}
    group |= {"WORLD_SIZE": str(len(rank_arguments)), "LOCAL_WORLD_SIZE": str(local_size)}
    with tempfile.NamedTemporaryFile("r") as stderr:
        processes = [
            start_command(arguments, function, stderr.name, **group, RANK=str(rank), LOCAL_RANK=str(rank % local_size))
            for rank, arguments in enumerate(rank_arguments)
        ]
        try:
            for process in processes:
                process.join(_RANK_TIMEOUT_SECONDS)
        finally:
            for process in processes:  # a rank waits indefinitely for one that exited before the rendezvous
                process.kill()
        return [process.exitcode for process in processes], stderr.read()


def run_two_ranks(arguments, function=main):
    """Assert that `function(arguments)` succeeds in two local processes, and return their stderr."""
    statuses, stderr = run_process_group([arguments, arguments], function)
    assert statuses == [0, 0], stderr
    return stderr
