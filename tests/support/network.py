"""Network namespaces that a test owns. Nothing in them can reach, or be reached from, outside."""

import ctypes
import os
import shutil
import subprocess

import pytest

from support.command import Command
from support.processes import wait_until

_CLONE_NEWNET = 0x40000000


def need_namespaces():
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        pytest.skip(f"needs {missing[0]}")
    probe = ["unshare", "--net", "ip", "link", "add", "name", "probe", "type", "veth"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces and veth devices")


class Namespace:
    def __init__(self):
        # It lasts until its input is closed, so at most as long as the test.
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = self._holder.pid
        self._path = f"/proc/{self.pid}/ns/net"
        wait_until(lambda: os.readlink(self._path) != os.readlink("/proc/self/ns/net"))
        self.prefix = ["nsenter", f"--net={self._path}"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.prefix, "ip", *words.split()], check=True)

    def surefoot(self, *words, env):
        path = self._path

        class Inside(Command):
            def _main(self, argv, env):
                with open(path) as namespace:
                    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
                os.environ.pop("GLOO_SOCKET_IFNAME", None)
                super()._main(argv, env)

        return Inside(*words, env=env)

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Network:
    """Nodes on one switch. Node N has the address 10.77.0.(N + 1)."""

    def __init__(self, count):
        self._switch, self.nodes = Namespace(), [Namespace() for _ in range(count)]
        self._switch.ip("link add name switch type bridge")
        self._switch.ip("link set switch up")
        for number, node in enumerate(self.nodes):
            self._switch.ip(f"link add name port{number} type veth peer name net0 netns {node.pid}")
            self._switch.ip(f"link set port{number} master switch up")
            node.ip(f"address add 10.77.0.{number + 1}/24 dev net0")
            node.ip("link set net0 up")

    def cut_off(self, number):
        """Its packets are lost without a word to anyone."""
        self._switch.ip(f"link set port{number} nomaster")

    def close(self):
        for each in (self._switch, *self.nodes):
            each.close()
