"""A Redis primary and its replica behind one address, as a managed service offers them."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import redis

from tests import servers


class _Forwarder(socketserver.ThreadingTCPServer):
    """Leads each new connection to `target`, and leaves open ones where they are, as DNS does."""

    daemon_threads = True
    request_queue_size = 128

    def finish_request(self, request, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as upstream:
            replies = threading.Thread(target=_relay, args=[upstream, request], daemon=True)
            replies.start()
            _relay(request, upstream)
            replies.join()


def _relay(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Node:
    def __init__(self, stack, folder):
        folder.mkdir()
        (self.port,) = servers.free_ports(1)
        options = ["--repl-diskless-sync-delay", 0]
        self.server = servers.Restartable(
            stack, lambda: servers.redis_server(folder, self.port, *options)
        )
        self.client = stack.enter_context(redis.Redis("127.0.0.1", self.port))

    def replication(self):
        return self.client.info("replication")


class RedisPair:
    def __init__(self, stack, folder):
        self.primary, self.replica = (Node(stack, folder / f"redis-{n}") for n in (1, 2))
        self._forwarder = stack.enter_context(_Forwarder(("127.0.0.1", 0), None))
        self._forwarder.target = self.primary.port
        threading.Thread(target=self._forwarder.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(self._forwarder.shutdown)
        self.url = f"redis://127.0.0.1:{self._forwarder.server_address[1]}/0"
        self.replica.client.replicaof("127.0.0.1", self.primary.port)

    def fail_over(self):
        """Makes a planned failover, which loses nothing and closes no idle connection."""
        self._wait_for_replica()
        self.primary.client.execute_command("FAILOVER")
        servers.wait_until(lambda: self.replica.replication()["role"] == "master", "the failover")
        self._swap()

    @contextmanager
    def losing_writes(self):
        """Promotes, when the block ends, a replica that has missed all writes made inside it."""
        self._wait_for_replica()
        self.replica.client.replicaof("NO", "ONE")
        yield
        self.primary.client.replicaof("127.0.0.1", self.replica.port)
        self._swap()

    def _swap(self):
        self.primary, self.replica = self.replica, self.primary
        self._forwarder.target = self.primary.port

    def _wait_for_replica(self):
        def has_caught_up():
            primary = self.primary.replication()
            is_online = primary.get("slave0", {}).get("state") == "online"
            offset = primary["master_repl_offset"]
            return is_online and self.replica.replication().get("slave_repl_offset", -1) >= offset

        servers.wait_until(has_caught_up, "the replica")
