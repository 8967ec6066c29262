"""Three hosts and a login node on one switch, made of namespaces that reach nothing else."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

HOSTS = ["host1", "host2", "host3"]
SUBNET = "10.77.0"
# It says when it is ready, and lasts until its input closes.
HOLD = "echo ready && exec cat"


class Network:
    """Each host has its own address, name and TCP stack. All share the file system."""

    def __init__(self, folder):
        self.folder, self.nodes = folder, {}
        names = [f"{SUBNET}.{number} {name}\n" for number, name in enumerate([*HOSTS, "login"], 1)]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(names))
        setup = f"mount --bind '{folder}/hosts' /etc/hosts && ip link add switch type bridge"
        self.add("login", ["unshare", "--map-root-user", "--mount"], setup)
        self.shell("login", f"ip address add {SUBNET}.4/24 dev switch && ip link set switch up")
        for number, host in enumerate(HOSTS, 1):
            self.add(host, [*self.enter("login"), "unshare"], "true")
            peer = f"peer name eth0 netns {self.nodes[host].pid}"
            self.shell("login", f"ip link add {host} up master switch type veth {peer}")
            self.shell(host, f"ip address add {SUBNET}.{number}/24 dev eth0 && ip link set eth0 up")

        # What mpirun calls in place of ssh. Its own output would be a way round a cut link.
        pids = "".join(f"{host}) pid={self.nodes[host].pid} ;; " for host in HOSTS)
        start = 'nsenter -t $pid -n -u sh -c "$*" >/dev/null 2>&1'
        agent = f"#!/bin/sh\ncase $1 in {pids}esac\nshift\nexec {start}\n"
        (folder / "agent").write_text(agent)
        (folder / "agent").chmod(0o755)

    def add(self, name, unshare, setup):
        script = f"hostname {name} && ip link set lo up && {setup} && {HOLD}"
        words = [*unshare, "--net", "--uts", "sh", "-c", script]
        self.nodes[name] = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if self.nodes[name].stdout.readline() != b"ready\n":
            raise PermissionError(f"cannot make the namespaces of {name}")

    def enter(self, name):
        target = ["-t", str(self.nodes[name].pid), "--preserve-credentials"]
        return ["nsenter", *target, "--user", "--mount", "--net", "--uts", "--wd=."]

    def shell(self, name, script):
        subprocess.run([*self.enter(name), "sh", "-c", script], check=True)

    def mpirun(self, *flags):
        """The words that start a job from the login node, with one rank on each host."""
        options = {
            "plm": "rsh",
            "plm_rsh_agent": self.folder / "agent",
            "plm_rsh_no_tree_spawn": 1,
            "btl_tcp_if_include": f"{SUBNET}.0/24",
            "oob_tcp_if_include": f"{SUBNET}.0/24",
        }
        settings = [word for option in options.items() for word in ["--mca", *option]]
        return [*self.enter("login"), "mpirun", *settings, "--host", ",".join(HOSTS), *flags]

    def shape(self, bits_per_second):
        """Limits every link, in both directions."""
        limit = f"root tbf rate {bits_per_second} burst 128k latency 20ms"
        for host in HOSTS:
            self.shell("login", f"tc qdisc replace dev {host} {limit}")
            self.shell(host, f"tc qdisc replace dev eth0 {limit}")

    def cut(self, host):
        """From now on its packets vanish, and no connection is reset."""
        self.shell("login", f"ip link set {host} down")

    def processes(self, name):
        """Those that jobs have started there."""
        holder, found = self.nodes[name].pid, []
        own = os.readlink(f"/proc/{holder}/ns/net")
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == own and int(process.name) != holder:
                    found.append(int(process.name))
        return found

    def kill(self, name):
        for process in self.processes(name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def close(self):
        for name, holder in self.nodes.items():
            self.kill(name)
            holder.communicate()
