"""Trains with several processes on this machine, each standing for a host."""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1, help="for each process")
    parser.add_argument("--gpu", action="store_true", help="otherwise CPU devices are simulated")
    parser.add_argument("--dry-run", action="store_true", help="print the commands")
    parser.add_argument("train", nargs=argparse.REMAINDER, help="arguments of `jaxagents train`")
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # Without -P, a clone's source folder would hide the installed package, which has the recipes.
    command = [sys.executable, "-P", "-m", "jaxagents", "train", *args.train, "--distributed"]

    processes = []
    for index in range(args.processes):
        own = ",".join(str(index * args.devices + n) for n in range(args.devices))
        on_cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(args.devices)}
        variables = {
            "JAX_COORDINATOR_ADDRESS": address,
            "JAX_COORDINATOR_BIND_ADDRESS": address,
            "JAXAGENTS_PROCESSES": str(args.processes),
            "JAXAGENTS_PROCESS_ID": str(index),
            **({"JAX_LOCAL_DEVICE_IDS": own} if args.gpu else on_cpu),
        }
        if args.dry_run:
            print(shlex.join([*(f"{k}={v}" for k, v in variables.items()), *command]))
        else:
            # In sessions of their own, so that one Ctrl-C reaches each of them once.
            processes.append(
                subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
            )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: [process.terminate() for process in processes])
    statuses = [process.wait() for process in processes]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
