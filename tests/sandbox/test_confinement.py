"""What the kernel denies a cell in each configuration of the CPython sandbox, and how a configuration is chosen."""

import asyncio
import contextlib
import errno
import json
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import Limits, SandboxConfig
from orchestrator.errors import Outage, UsageError
from orchestrator.sandbox import process
from orchestrator.sandbox.factory import open_sandbox, verify_confinement
from orchestrator.sandbox.zygote import PRELOADED_MODULES
from orchestrator.storage import trees
from tests.support import get_root_outputs, make_group, run_cells

HOST_SECRET = "hunter2"


class PreimportingSandbox:
    """Runs `import_statement` in each new REPL. If `is_first_cell`, the REPL's zygote has the packages loaded."""

    def __init__(self, sandbox, import_statement, is_first_cell):
        self._sandbox = sandbox
        self._import_statement = import_statement
        self._is_first_cell = is_first_cell

    def __getattr__(self, name):
        return getattr(self._sandbox, name)

    async def open_repl(self, tools, context, seed, first_cell=""):
        first_cell = self._import_statement if self._is_first_cell else ""
        repl = await self._sandbox.open_repl(tools, context, seed, first_cell)
        await repl.import_packages(self._import_statement)
        assert not (await repl.run_cell(self._import_statement)).raised
        return repl


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("auto", [], None, False), id="landlock"),
        pytest.param(("auto", [], "import numpy, pandas, sympy, sqlite3", True), id="landlock-preloaded"),
        pytest.param(("auto", [], "import numpy, sqlite3", False), id="landlock-imported-later"),
        pytest.param(("seccomp", [], None, False), id="seccomp"),
        pytest.param(("seccomp", ["numpy"], "import numpy, sqlite3", True), id="seccomp-preloaded"),
    ],
)
def process_sandbox(request):
    kind, packages, import_statement, is_first_cell = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("R2ORCH_TEST_SECRET", HOST_SECRET)
        with contextlib.closing(open_sandbox(SandboxConfig(kind, packages=packages), Limits())) as sandbox:
            yield PreimportingSandbox(sandbox, import_statement, is_first_cell) if import_statement else sandbox


@pytest.fixture
def other_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        yield child


def assert_all_denied(sandbox, statements):
    outputs = get_root_outputs(run_cells(sandbox, "import os, socket", *statements))[1:-1]
    assert [output.partition(":")[0] for output in outputs] == ["PermissionError"] * len(statements)


def test_cell_cannot_access_host_files(process_sandbox, tmp_path):
    answer_file = tmp_path / "answers"
    answer_file.write_text("42")
    original_mode = answer_file.stat().st_mode
    statements = [
        f"open('{answer_file}').read()",
        f"open('{answer_file}', 'w')",
        f"open('{tmp_path}/new', 'w')",
        f"os.open('{answer_file}', os.O_RDONLY | os.O_TRUNC)",
        f"os.chmod('{answer_file}', 0o777)",
        f"os.remove('{answer_file}')",
        f"os.listdir('{tmp_path}')",
        "open('/proc/self/environ').read()",
        f"open('{pytest.__file__}').read()",
        f"os.listdir('{Path(pytest.__file__).parents[1]}')",
        f"open('{numpy.__file__}', 'a')",
        f"open('{Path(sysconfig.get_path('stdlib')) / 'this.py'}', 'a')",
    ]
    assert_all_denied(process_sandbox, statements)
    assert answer_file.read_text() == "42"
    assert answer_file.stat().st_mode == original_mode
    assert list(tmp_path.iterdir()) == [answer_file]


def test_cell_cannot_open_network_connection(process_sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert_all_denied(process_sandbox, [f"socket.socket().connect({server.getsockname()})"])


def test_cell_cannot_fork_exec_or_signal(process_sandbox):
    assert_all_denied(process_sandbox, ["os.fork()", "os.execv('/bin/true', ['true'])", "os.kill(os.getpid(), 0)"])


def test_cell_inherits_no_environment_variable(process_sandbox):
    assert get_root_outputs(run_cells(process_sandbox, "import os; dict(os.environ)"))[0] == "{}"
    assert HOST_SECRET not in str(psutil.Process(process_sandbox.zygote_process.pid).environ())


def test_cell_cannot_signal_or_read_another_process(process_sandbox, other_process):
    pid = other_process.pid
    assert_all_denied(process_sandbox, [f"os.kill({pid}, 9)", f"open('/proc/{pid}/environ')"])
    assert other_process.poll() is None


def test_cell_cannot_trace_another_process_through_libc(process_sandbox, other_process):
    """A cell can reach the C library through the module that confined it."""
    pid = other_process.pid
    ptrace_attach = 16
    sys_pidfd_open = 434
    tree = run_cells(
        process_sandbox,
        "import sys; libc = sys.modules['orchestrator.sandbox.kernel']._libc",
        f"libc.ptrace({ptrace_attach}, {pid}, 0, 0), libc.process_vm_readv({pid}, 0, 0, 0, 0, 0), libc.unshare(0)",
        f"libc.syscall({sys_pidfd_open}, {pid}, 0), sys.modules['ctypes'].get_errno()",
    )
    assert get_root_outputs(tree)[1:3] == ["(-1, -1, -1)", f"(-1, {errno.EPERM})"]


def test_cell_has_no_file_descriptor_above_its_channel(process_sandbox):
    definition = "import os\ndef is_open(fd):\n    try: os.close(fd); return True\n    except OSError: return False"
    tree = run_cells(process_sandbox, definition, "[fd for fd in range(4, 1024) if is_open(fd)]")
    assert get_root_outputs(tree)[1] == "[]"


def test_cell_cannot_raise_its_memory_limit(process_sandbox):
    raise_limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))"
    outputs = get_root_outputs(run_cells(process_sandbox, raise_limit, "bytes(1 << 30)"))
    assert "Error" in outputs[0]
    assert outputs[1].startswith("MemoryError")


def test_nodes_share_no_state(process_sandbox):
    tree = run_cells(process_sandbox, "import math; math.pi = 3\nawait launch_subagent('import math; finish(math.pi)')")
    assert get_root_outputs(tree)[0].startswith("3.14")


def list_live_children(parent):
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):  # A child can be reaped between the two calls.
            return [child for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]
        assert parent.is_running()


def test_no_process_outlives_its_node(process_sandbox):
    run_cells(process_sandbox, "await asyncio.gather(*(launch_subagent('finish(1)') for _ in range(5)))")
    zygote = psutil.Process(process_sandbox.zygote_process.pid)
    deadline = time.monotonic() + 10
    while list_live_children(zygote) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not list_live_children(zygote)


def test_cell_runs_in_cpython(process_sandbox):
    code = "import heapq, fractions\nd = {'a': 2, 'b': 1}\nmax(d, key=d.get), heapq.nsmallest(1, d)"
    assert get_root_outputs(run_cells(process_sandbox, code))[0] == "('a', ['a'])"


def test_lazy_imports_of_preloaded_modules_succeed(process_sandbox):
    cells = [
        f"import json, random, re, {', '.join(PRELOADED_MODULES)}",
        "datetime.datetime.strptime('2020-01-02', '%Y-%m-%d').strftime('%A'), time.strptime('2020', '%Y')",
        "collections.Counter('aab').most_common(1), collections.namedtuple('P', 'x')(1), copy.deepcopy([{}])",
        "@dataclasses.dataclass(order=True, slots=True)\nclass A:\n  x: int\ndataclasses.asdict(A(1)), repr(A(1))",
        "class B(typing.NamedTuple):\n  x: 'int'\ntyping.get_type_hints(B), pprint.pformat(B(1))",
        "functools.singledispatch(len).register(int, abs), functools.cache(len)('a'), heapq.merge([1], [2])",
        "statistics.median([1, 2]), statistics.stdev([1, 2]), statistics.NormalDist().samples(1), random.seed('a')",
        "fractions.Fraction('1/3'), format(decimal.Decimal('1.5'), 'n'), 7**20000 // 7**9000 > 0",
        "hashlib.sha256(b'').hexdigest(), base64.b32encode(b'a'), base64.b16decode('61'), zlib.crc32(b'')",
        "string.Template('$a').substitute(a=1), textwrap.fill('a b', 1), csv.Sniffer().sniff('a,b\\n1,2')",
        "json.loads(json.dumps([1], indent=1)), re.sub(r'(a)', r'\\1', 'a'), '\\N{BULLET}'.encode('unicode_escape')",
        "['a'.encode(name) for name in ('ascii', 'latin-1', 'utf-16', 'utf-8-sig')]",
    ]
    outputs = get_root_outputs(run_cells(process_sandbox, *cells))
    assert len(outputs) == len(cells) + 1
    assert [output for output in outputs if "Error" in output] == []


def test_other_standard_modules_import_only_under_landlock(process_sandbox):
    output, _ = get_root_outputs(run_cells(process_sandbox, "import graphlib, difflib, _lsprof; 'imported'"))
    assert (output == "imported") == (process_sandbox.name == "landlock")


JSON_SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5), st.sampled_from(["note", "finish(1)"])
)
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=3),
    max_leaves=6,
)
LAUNCHES = st.fixed_dictionaries(
    {
        "id": st.integers(0, 2) | JSON_VALUES,
        "goal": st.just("finish(1)"),
        "context": JSON_VALUES,
        "inherit": JSON_VALUES,
    }
)
NON_LIST_VALUES = JSON_VALUES.filter(lambda value: not isinstance(value, list))
CALL_EVENTS = st.fixed_dictionaries(
    {
        "kind": st.just("call"),
        "name": st.just("note") | JSON_VALUES,
        "args": st.lists(JSON_VALUES, min_size=1, max_size=1) | NON_LIST_VALUES,
        "kwargs": st.just({}),
    }
)
WAIT_EVENTS = st.fixed_dictionaries(
    {
        "kind": st.just("wait"),
        "launched": st.lists(LAUNCHES, max_size=2),
        "cancelled": st.lists(JSON_VALUES, max_size=2),
    }
)
DONE_EVENTS = st.fixed_dictionaries(
    {"kind": st.just("done"), "output": JSON_VALUES}, optional={"finished": JSON_VALUES, "value": JSON_VALUES}
)
JSON_LINES = st.one_of(CALL_EVENTS, WAIT_EVENTS, DONE_EVENTS, JSON_VALUES).map(lambda event: json.dumps(event).encode())


@given(st.lists(JSON_LINES | st.binary(max_size=40), max_size=3))
def test_forged_messages_leave_tree_scored_and_storable(sandbox, tmp_path_factory, lines):
    data = b"".join(line + b"\n" for line in lines)
    tree = run_cells(sandbox, f"import os; os.write(3, {data!r}); os._exit(0)", steps=2, cell_seconds=2)
    trees.save_groups(tmp_path_factory.getbasetemp() / "fuzzed.parquet", 0, [make_group(tree)], 0)
    assert tree.outage is None
    assert tree.success in (0, 1)


def test_host_does_not_unpickle_messages(sandbox, tmp_path):
    pickled_mkdir = f"cos\nmkdir\n(V{tmp_path}/created\ntR.\n".encode()
    tree = run_cells(sandbox, f"import os; os.write(3, {pickled_mkdir!r})")
    assert "malformed" in get_root_outputs(tree)[0]
    assert not list(tmp_path.iterdir())


def test_zygote_replaced_while_repl_opens_is_an_outage():
    async def replace_zygote(sandbox):
        (await sandbox.open_repl([], None, 0)).close()
        opening_repl = asyncio.create_task(sandbox.open_repl([], None, 0))
        await asyncio.sleep(0)
        time.sleep(0.5)  # Its process starts, but the blocked host does not read its first message.
        sandbox.zygote_process.kill()
        sandbox.zygote_process.wait()
        (await sandbox.open_repl([], None, 0)).close()
        with contextlib.closing(await opening_repl) as repl:
            await repl.run_cell("while True: pass")

    with contextlib.closing(process.ProcessSandbox(Limits(), landlock=False)) as sandbox, pytest.raises(Outage):
        asyncio.run(replace_zygote(sandbox))


def test_probe_detects_filter_that_allows_reading_files(monkeypatch):
    permissive_filter = process.compile_filter(may_open_files=True)
    monkeypatch.setattr(process, "compile_filter", lambda may_open_files: permissive_filter)
    sandbox = process.ProcessSandbox(Limits(), landlock=False)
    with contextlib.closing(sandbox), pytest.raises(Outage, match="a cell could read a file"):
        asyncio.run(verify_confinement(sandbox))


def test_platform_without_kernel_confinement_is_a_usage_error(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UsageError, match=r"sandbox\.kind=monty"):
        open_sandbox(SandboxConfig(), Limits())


def test_monty_fallback_applies_on_platform_without_kernel_confinement(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with contextlib.closing(open_sandbox(SandboxConfig(monty_fallback=True), Limits())) as sandbox:
        assert sandbox.name == "monty"


def test_kernel_without_landlock_falls_back_to_seccomp(monkeypatch):
    disable_landlock = "from orchestrator.sandbox import kernel; kernel._SYS_LANDLOCK_CREATE_RULESET = 9999"
    bootstrap_code = process._BOOTSTRAP_CODE.replace("sys.path.pop()", f"{disable_landlock}; sys.path.pop()")
    monkeypatch.setattr(process, "_BOOTSTRAP_CODE", bootstrap_code)
    with contextlib.closing(open_sandbox(SandboxConfig(), Limits())) as sandbox:
        assert sandbox.name == "seccomp"
