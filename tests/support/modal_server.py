"""A stand-in for Modal's service on loopback, for its unmodified client. It follows Modal's documents, not the service.

A function's body really runs, in a process with only the files that were mounted and the secrets that were attached.
The packages are this Python's. Each container has its own copy of the volume, in a mount namespace, and one that is told
to stop is killed when its notice is over.
"""

import asyncio
import hashlib
import itertools
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from aiohttp import web
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_volume import VolumeCopy, scan

BLOCK_BYTES = 8 * 2**20
Result = api.GenericResult

CONTAINER = """
import importlib, os, signal, sys
from pathlib import Path
import modal
from modal._serialization import deserialize, serialize
from modal._utils.async_utils import synchronizer

def cancel(*_):
    raise modal.exception.InputCancellation()

root, module, name, arguments, result = sys.argv[1:]
sys.path.insert(0, root)
function = getattr(importlib.import_module(module), name)
assert sys.modules[module].__file__.startswith(root)
args, kwargs = deserialize(Path(arguments).read_bytes(), synchronizer._translate_in(modal.Client.from_env()))
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR1, cancel)
os.close(int(os.environ.pop("ENTERED")))
Path(result).write_bytes(serialize(function(*args, **kwargs)))
"""
# Followed by a folder, the path at which to see it, and a command.
IN_NAMESPACE = (
    *("unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)),
    *("sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh"),
)


@dataclass
class Call:
    function: api.Function
    arguments: bytes
    process: object = None
    result: Result = None
    is_preempted: bool = False
    # Those of its latest container. The token tells the server which container is asking.
    token: str = ""
    copy: VolumeCopy = None

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("MODAL_TOKEN_ID") == self.token)
        return found

    def has_open_files(self, folder):
        for pid in (self.process.pid, *(each.pid for each in psutil.Process(self.process.pid).children(True))):
            for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
                with suppress(OSError):
                    if descriptor.readlink().is_relative_to(folder):
                        return True
        return False


class Service:
    def __init__(self, folder, container_env):
        self.folder, self.volume, self.container_env = folder, folder / "volume", container_env
        self.volume.mkdir()
        # By function name, the exception that its calls end with.
        self.broken = {}
        # By method, how many of the containers' next requests fail: before they are carried out, and after.
        self.refusals, self.lost_answers = Counter(), Counter()
        # From telling a container to stop until killing it, and how long a worker's explicit commit takes.
        self.notice_seconds, self.commit_seconds = 30, 0
        # The time between background commits, and the paths that they include. Modal does not say that they are whole.
        self.background_seconds, self.in_background = 1, lambda name: True
        self.downloaded_bytes, self.caller = 0, None
        self.objects, self.contents, self.calls, self.requests, self.named_secrets = {}, {}, {}, [], {}
        self.uploaded_bytes, self.is_silent, self._numbers, self._running = 0, False, itertools.count(), set()

    def __mapping__(self):
        def handler(method):
            async def handle(stream):
                request = await stream.recv_message()
                self.requests.append((method.name, request))
                while self.is_silent:
                    await asyncio.sleep(0.05)
                if not hasattr(self, method.name):
                    raise GRPCError(Status.UNIMPLEMENTED, method.name)
                token = stream.metadata.get("x-modal-token-id")
                caller = next((call for call in self.calls.values() if call.token == token), None)
                if method.name == "VolumeCommit" and caller and caller.function.function_name != "coordinate":
                    await asyncio.sleep(self.commit_seconds)
                fail_if_due(self.refusals, caller)
                self.caller = caller
                answer = reply(**getattr(self, method.name)(request) or {})
                fail_if_due(self.lost_answers, caller)
                await stream.send_message(answer)

            def fail_if_due(counts, caller):
                if caller and counts[method.name] > 0:
                    counts[method.name] -= 1
                    # The client does not try again by itself after this status.
                    raise GRPCError(Status.DATA_LOSS, "a passing fault")

            reply = method.output_type._concrete_class
            kind = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
            return Handler(handle, kind, method.input_type._concrete_class, reply)

        service = api.DESCRIPTOR.services_by_name["ModalClient"]
        return {f"/{service.full_name}/{method.name}": handler(method) for method in service.methods}

    def sent(self, name):
        return [request for method, request in self.requests if method == name]

    def _new(self, prefix, value=None):
        name = f"{prefix}-{next(self._numbers):022}"
        self.objects[name] = value
        return name

    def _nothing(self, request):
        pass

    AppHeartbeat = AppPublish = AppClientDisconnect = _nothing

    def _living_caller(self):
        if self.caller is None or self.caller.copy is None:
            raise GRPCError(Status.FAILED_PRECONDITION, "only a running container has the volume mounted")
        return self.caller

    def VolumeCommit(self, request):
        self._living_caller().copy.commit()

    def VolumeReload(self, request):
        if self._living_caller().has_open_files(self.volume):
            raise GRPCError(Status.FAILED_PRECONDITION, "there are open files preventing the operation")
        self.caller.copy.reload()

    def EnvironmentGetOrCreate(self, request):
        return {
            "environment_id": "en-1",
            "metadata": {"name": "main", "settings": {"image_builder_version": "2025.06"}},
        }

    def AppCreate(self, request):
        return {"app_id": self._new("ap")}

    def ImageGetOrCreate(self, request):
        return {
            "image_id": self._new("im"),
            "result": {"status": Result.GENERIC_STATUS_SUCCESS},
            "metadata": {"image_builder_version": "2025.06"},
        }

    def SecretGetOrCreate(self, request):
        if request.deployment_name and request.deployment_name not in self.named_secrets:
            raise GRPCError(Status.NOT_FOUND, f"Secret '{request.deployment_name}' not found")
        return {"secret_id": self._new("st", self.named_secrets.get(request.deployment_name) or dict(request.env_dict))}

    def BlobCreate(self, request):
        blob = self._new("bl")
        return {"blob_ids": [blob], "upload_urls": {"items": [f"{self.http}/blob/{blob}"]}}

    def MountBatchedCheckExistence(self, request):
        return {
            "missing_sha256_hex_hashes": [digest for digest in request.sha256_hex_hashes if digest not in self.contents]
        }

    def MountPutFile(self, request):
        if request.WhichOneof("data_oneof"):
            self.contents[request.sha256_hex] = self.objects.get(request.data_blob_id, request.data)
            self.uploaded_bytes += len(self.contents[request.sha256_hex])
        return {"exists": request.sha256_hex in self.contents}

    def MountGetOrCreate(self, request):
        return {
            "mount_id": self._new("mo", list(request.files)),
            "handle_metadata": {"content_checksum_sha256_hex": "0"},
        }

    def _write(self, root, files):
        for file in files:
            path = root / file.filename.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(".upload")
            partial.write_bytes(self.contents[file.sha256_hex])
            partial.chmod(file.mode or 0o644)
            partial.replace(path)

    def _existing(self, name):
        if not (path := self.volume / name.lstrip("/")).exists(follow_symlinks=False):
            raise GRPCError(Status.NOT_FOUND, f"No such file: {name}")
        return path

    def VolumeGetOrCreate(self, request):
        return {"volume_id": "vo-1", "metadata": {"version": api.VOLUME_FS_VERSION_V1, "name": request.deployment_name}}

    def VolumePutFiles(self, request):
        self._write(self.volume, request.files)

    def VolumeRemoveFile(self, request):
        path = self._existing(request.path)
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif request.recursive:
            shutil.rmtree(path)
        else:
            raise GRPCError(Status.INVALID_ARGUMENT, f"{request.path} is a directory")

    def VolumeListFiles(self, request):
        def entry(path):
            kind = "SYMLINK" if path.is_symlink() else "DIRECTORY" if path.is_dir() else "FILE"
            return {"path": str(path.relative_to(self.volume)), "type": kind, "size": path.lstat().st_size}

        if (path := self._existing(request.path)).is_symlink() or path.is_file():
            return {"entries": [entry(path)]}
        return {"entries": [entry(path / name) for name in (scan(path) if request.recursive else path.iterdir())]}

    def VolumeGetFile2(self, request):
        data = self._existing(request.path).read_bytes()
        self.downloaded_bytes += len(data)
        blocks = [self._new("bl", data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)]
        return {
            "get_urls": [f"{self.http}/blob/{block}" for block in blocks],
            "size": len(data),
            "start": 0,
            "len": len(data),
        }

    def FunctionPrecreate(self, request):
        return {"function_id": self._new("fu")}

    def FunctionCreate(self, request):
        function = self.objects[request.existing_function_id] = request.function
        formats = {
            "supported_input_formats": [api.DATA_FORMAT_PICKLE],
            "supported_output_formats": [api.DATA_FORMAT_PICKLE],
        }
        return {
            "function_id": request.existing_function_id,
            "function_data": {"ranked_functions": [{"rank": 1, "function": function}]},
            "handle_metadata": {
                "function_name": function.function_name,
                "function_type": function.function_type,
                **formats,
            },
        }

    def FunctionMap(self, request):
        given, call_id = request.pipelined_inputs[0].input, self._new("fc")
        call = self.calls[call_id] = Call(
            self.objects[request.function_id], self.objects.get(given.args_blob_id, given.args)
        )
        self._running.add(asyncio.create_task(self._run(call_id, call)))
        return {"function_call_id": call_id, "pipelined_inputs": [{"idx": 0, "input_id": self._new("in")}]}

    def FunctionCallFromId(self, request):
        return {"function_call_id": request.function_call_id, "num_inputs": 1}

    def FunctionGetOutputs(self, request):
        result = self.calls[request.function_call_id].result
        return (
            {"outputs": [{"result": result, "data_format": api.DATA_FORMAT_PICKLE}]}
            if result
            else {"num_unfinished_inputs": 1}
        )

    def FunctionCallCancel(self, request):
        self._stop(self.calls[request.function_call_id], Result.GENERIC_STATUS_TERMINATED)

    def _stop(self, call, status):
        if call.result is None:
            call.result = Result(status=status)
            self._give_notice(call, signal.SIGUSR1)

    def _give_notice(self, call, number):
        if (process := call.process) and process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)
            self.loop.call_later(self.notice_seconds, lambda: call.process is process and self.kill(call))

    def kill(self, call):
        """Ends the container at once. What it has not committed is lost."""
        if (process := call.process).returncode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    def running(self, name):
        return [
            call
            for call in list(self.calls.values())
            if call.function.function_name.startswith(name) and call.process and call.process.returncode is None
        ]

    def preempt(self, call):
        call.is_preempted = True
        self.loop.call_soon_threadsafe(self._give_notice, call, signal.SIGINT)

    async def _run(self, call_id, call):
        function, root = call.function, self.folder / call_id
        root.mkdir()
        # Containers share the mounted code, so that Python compiles it once.
        if not (mounted := self.folder / "-".join(["mounted", *sorted(function.mount_ids)])).exists():
            for mount in function.mount_ids:
                self._write(mounted, self.objects[mount] or ())
        for mount in function.volume_mounts:
            assert Path(mount.mount_path) == self.volume, "the site must mount the volume at the server's folder"
        (root / "arguments").write_bytes(call.arguments)
        retries = function.retry_policy.retries
        if error := self.broken.get(function.function_name):
            call.result = Result(status=Result.GENERIC_STATUS_FAILURE, data=pickle.dumps(error))
        while call.result is None:
            call.is_preempted = False
            status = await self._run_container(call, root, mounted)
            if call.result is None and status == 0:
                call.result = Result(status=Result.GENERIC_STATUS_SUCCESS, data=(root / "result").read_bytes())
            elif call.result is None and not call.is_preempted and (retries := retries - 1) < 0:
                call.result = Result(
                    status=Result.GENERIC_STATUS_INTERNAL_FAILURE, exception=(root / "log").read_text()[-2000:]
                )

    async def _run_container(self, call, root, mounted):
        function, (entered, entering) = call.function, os.pipe()
        call.token, call.copy = f"ak-{os.urandom(8).hex()}", VolumeCopy(self.volume, root / "volume")
        secrets = {name: value for secret in function.secret_ids for name, value in self.objects[secret].items()}
        own = {"MODAL_TOKEN_ID": call.token, "ENTERED": str(entering)}
        with (root / "log").open("a") as log:
            call.process = await asyncio.create_subprocess_exec(
                *(*IN_NAMESPACE, call.copy.folder, self.volume, sys.executable, "-P", "-c", CONTAINER),
                *(mounted / "root", function.module_name, function.implementation_name),
                *(root / "arguments", root / "result"),
                env=self.container_env | self.client_env | secrets | own,
                cwd=root,
                stdout=log,
                stderr=log,
                pass_fds=[entering],
            )
        os.close(entering)
        if call.result:
            self.kill(call)
        # A timeout counts from when the function is entered.
        is_entered = asyncio.Event()
        self.loop.add_reader(entered, is_entered.set)
        await is_entered.wait()
        self.loop.remove_reader(entered)
        os.close(entered)
        timer = self.loop.call_later(function.timeout_secs, self._stop, call, Result.GENERIC_STATUS_TIMEOUT)
        ended = asyncio.create_task(call.process.wait())
        while not (await asyncio.wait([ended], timeout=self.background_seconds))[0]:
            call.copy.commit(self.in_background)
        timer.cancel()
        for process in call.processes():
            with suppress(psutil.Error):
                process.kill()
        if ended.result() != -signal.SIGKILL:
            call.copy.commit()
        shutil.rmtree(call.copy.folder, ignore_errors=True)
        call.copy = None
        return ended.result()

    async def _blob(self, request):
        if request.method == "GET":
            return web.Response(body=self.objects[request.match_info["id"]])
        data = self.objects[request.match_info["id"]] = await request.read()
        return web.Response(headers={"ETag": f'"{hashlib.md5(data).hexdigest()}"'})

    async def serve(self, started):
        self.loop, self.stopping = asyncio.get_running_loop(), asyncio.Event()
        rpc_socket, http_socket = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        url, self.http = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in (rpc_socket, http_socket))
        self.client_env = {
            "MODAL_SERVER_URL": url,
            "MODAL_STREAMS_URL": url,
            "MODAL_TOKEN_ID": "ak-test",
            "MODAL_TOKEN_SECRET": "as-test",
            "MODAL_CONFIG_PATH": str(self.folder / "absent.toml"),
            "MODAL_DISABLE_API_PROXY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        application = web.Application(client_max_size=2**30)
        application.router.add_route("*", "/blob/{id}", self._blob)
        runner, server = web.AppRunner(application), Server([self])
        await runner.setup()
        await web.SockSite(runner, http_socket).start()
        await server.start(sock=rpc_socket)
        started.set()
        await self.stopping.wait()
        self.is_silent, self.notice_seconds = False, 2
        for call in self.calls.values():
            self._stop(call, Result.GENERIC_STATUS_TERMINATED)
        await asyncio.gather(*self._running)
        server.close()
        await server.wait_closed()
        await runner.cleanup()


@contextmanager
def modal_for(workspace, folder):
    """Points the workspace's client at a new server, and at nothing else."""
    folder.mkdir()
    container_env = {
        name: value
        for name, value in workspace.env.items()
        if name in ("PATH", "LAUNCH_NVML") or name.startswith("JAX_")
    }
    service, started = Service(folder, container_env), threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(service.serve(started)), daemon=True)
    thread.start()
    assert started.wait(60)
    workspace.env |= service.client_env
    try:
        yield service
    finally:
        service.loop.call_soon_threadsafe(service.stopping.set)
        thread.join(120)
