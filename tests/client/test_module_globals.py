"""A call sees the globals of the user's modules as the caller has them, and no secret besides."""

import pickle
from textwrap import dedent, indent

import pytest

from askmesh.client.needs.private_values import PrivateValues
from askmesh.errors import UsageError
from askmesh.pickling.calls import CallPickler
from tests.support.pickled_calls import Captured

CONFIG = """
    import dataclasses, functools, os, threading
    from pathlib import Path
    SCALE = 1
    TOKEN = None
    OPTIONS = {"scale": 1}
    LOADED = None
    COMPUTED = int("1")
    LOCK = threading.Lock()
    @dataclasses.dataclass
    class Settings:
        scale: int = 1
        token: str = ""
    SMALL, LARGE = Settings(1), Settings(10)
    CURRENT = SMALL
    class Limits:
        MOST = 1
        def most(self): return self.MOST
    class Service:
        def __init__(self): self.lock, self.scale = threading.Lock(), 1
        def run(self): return self.scale
    SERVICE = Service()
    def one(): return 1
    def ten(): return 10
    def defaulted(options=OPTIONS): return options["scale"]
    @functools.cache
    def cached(): return SCALE
    def wrap(function): return lambda: function()
    @wrap
    def wrapped(): return SCALE
    HANDLERS = {"scale": lambda: SCALE}
    @functools.singledispatch
    def size(value): return 1
"""
CHANGES = {
    "config.SCALE": "config.SCALE = 10",
    "config.COMPUTED": "config.COMPUTED = 10",
    "config.ADDED": "config.ADDED = 10",
    "SCALE": "mine.SCALE = 10",
    "config.OPTIONS['scale']": "config.OPTIONS['scale'] = 10",
    "sum(config.OPTIONS.values())": "config.OPTIONS['more'] = 9",
    "config.OPTIONS.get('scale', 10)": "del config.OPTIONS['scale']",
    "config.LOADED['a']['b']": "config.LOADED = {'a': {'b': 10}}",
    "int(config.LOADED.sum())": "import numpy; config.LOADED = numpy.arange(5)",
    "config.LOADED.n": "import argparse; config.LOADED = argparse.Namespace(n=10)",
    "config.CURRENT.scale * config.SMALL.scale": "config.CURRENT = config.LARGE",
    "config.Limits().most()": "config.Limits.MOST = 10",
    "config.SERVICE.run()": "config.SERVICE.scale = 10",
    "config.one()": "config.one = config.ten",
    "config.ten() - config.one()": "config.one = lambda: 0",
    "config.defaulted()": "config.OPTIONS['scale'] = 10",
    "config.cached()": "config.SCALE = 10",
    "config.wrapped()": "config.SCALE = 10",
    "config.HANDLERS['scale']()": "config.SCALE = 10",
    "getattr(config, 'SCALE')": "config.SCALE = 10",
    "(lambda module: module.SCALE)(config)": "config.SCALE = 10",
    "config.LOADED()": "import plugin; plugin.N = 10; config.LOADED = plugin.get",
    "config.one.level": "config.one.level = 10",
    "config.size(0)": "config.size.register(int, lambda _: 10)",
    "late()": "config.SCALE = 10",
}


def captured(folder, script, mine="", **files):
    mine = f"import config, os\nfrom config import SCALE\n{mine}"
    files = {"config.py": CONFIG, "mine.py": mine, **files}
    return Captured(folder, f"import config, mine, os\n{script}", files)


def refusal(call):
    return f"try: {call}\nexcept Exception as error: submit(str, error.message)\n"


def test_every_way_to_change_a_global_reaches_the_call(tmp_path):
    files, script = {"plugin.py": "N = 1\ndef get(): return N"}, ""
    for n, (read, change) in enumerate(CHANGES.items()):
        files[f"config{n}.py"] = CONFIG
        files[f"late{n}.py"] = f"import config{n}\ndef get(): return config{n}.SCALE"
        files[f"mine{n}.py"] = f"""
            import config{n} as config
            from config{n} import SCALE
            def late():
                from late{n} import get
                return get()
            def f(): return {read}
        """
        script += f"import config{n} as config, mine{n} as mine; {change}; submit(mine.f)\n"
    answers = Captured(tmp_path, script, files).answers()
    assert dict(zip(CHANGES, answers, strict=True)) == dict.fromkeys(CHANGES, 10)


def test_each_call_has_the_values_of_its_own_moment_in_its_key_and_in_any_order(tmp_path):
    script = "for n in 1, 10, 20, 1:\n  config.SCALE = config.OPTIONS['n'] = n\n"
    script += "  submit(mine.f), submit(lambda: config.SCALE + sum(config.OPTIONS.values()))"
    found = captured(tmp_path, script, "def f(): return config.SCALE")
    assert len(set(found.keys)) == 6 and found.keys[:2] == found.keys[6:]
    found.calls.reverse()
    assert found.answers() == [3, 1, 41, 20, 21, 10, 3, 1]


def test_a_global_that_is_added_between_calls_is_seen(tmp_path):
    script = "f = lambda: getattr(config, 'NEW', 1)\nsubmit(f); config.NEW = 10; submit(f)"
    assert captured(tmp_path, script).answers() == [1, 10]


def test_what_the_code_does_not_read_stays_at_home_and_out_of_the_key(tmp_path):
    mine = """
def f(): return config.SCALE, config.OPTIONS["scale"], config.CURRENT.scale
def uncalled(): return config.TOKEN"""
    script = "submit(mine.f)\nconfig.TOKEN = config.OPTIONS['t'] = config.CURRENT.token = 'hush'\n"
    found = captured(tmp_path, script + "submit(mine.f), submit(lambda: config.SCALE)", mine)
    assert b"hush" not in pickle.dumps(found.calls)
    assert found.keys[0] == found.keys[1]
    assert found.answers() == [[1, 1, 1], [1, 1, 1], 1]


def test_a_worker_keeps_its_own_paths_objects_and_changes(tmp_path):
    mine = """
import random
HERE = os.path.dirname(__file__)
PATHS = {"source": os.path.join(HERE, "mine.py"), "n": 1}
class Missing: pass
MISSING, DRAW, CALLS = Missing(), random.Random(), []
PAIR = (lambda held: lambda: held)(MISSING)
def f():
    with config.LOCK:
        CALLS.append(DRAW.random())
    return HERE, dict(PATHS), PAIR() is MISSING, len(CALLS)"""
    found = captured(tmp_path, "mine.PATHS['n'] = 2; submit(mine.f), submit(mine.f)", mine)
    assert b"random" not in pickle.dumps(found.calls)
    paths = {"source": str(tmp_path / "node/mine.py"), "n": 2}
    assert found.answers() == [[str(tmp_path / "node"), paths, True, n] for n in (1, 2)]


def test_a_change_that_cannot_be_sent_is_named(tmp_path):
    mine = """
HELD = None
def f(): return bool(config.LOADED)
def lazy():
    global HELD
    HELD = HELD or config.threading.Lock()
    return True
def by_name(name): return getattr(config, name.upper())"""
    script = "config.LOADED = config.LOCK; mine.lazy(); submit(mine.f), submit(mine.lazy)\n"
    script += "config.LOADED, config.SCALE = None, 10\n" + refusal("submit(mine.by_name, 'scale')")
    lock, lazy, by_name = captured(tmp_path, script, mine).answers()
    assert "config.LOADED was set at run time, and a _thread.lock cannot be sent" in lock
    assert lazy is True
    assert "config.SCALE was set at run time" in by_name


def test_a_scripts_global_travels_unless_it_holds_a_secret_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("ZZ_KEY", "hush-hush-hush")
    monkeypatch.setenv("ZZ_TOKENIZER", "loud-and-clear")
    monkeypatch.setenv("ZZ_PASSWORD", "postgres")
    script = "HEADER, MODE = 'Bearer ' + os.environ['ZZ_KEY'], os.environ['ZZ_TOKENIZER']\n"
    script += refusal("submit(lambda: HEADER)") + refusal("submit(lambda key=HEADER: key)")
    script += "NAME = 'postgresql'; submit(lambda: (MODE, NAME)), submit(len, HEADER)"
    *refused, plain, length = captured(tmp_path, script).answers()
    assert ["holds the environment variable ZZ_KEY" in one for one in refused] == [True, True]
    assert (plain, length) == (["loud-and-clear", "postgresql"], 21)


@pytest.mark.parametrize(
    "secret", ["hush-hush-hush", "qzvhxkwpmrtbnjdl", "horse_battery_staple", "swordfish"]
)
def test_only_the_same_value_in_env_lets_a_scripts_secret_go(monkeypatch, secret):
    monkeypatch.setenv("ZZ_KEY", secret)
    token = f"Bearer {secret}"

    def dump(env):
        return CallPickler(guard=PrivateValues(env).check_script).dump(lambda: token, ())

    for env in {}, {"ZZ_KEY": None}, {"ZZ_KEY": "dummy"}:
        with pytest.raises(UsageError, match=r"token, which <lambda> uses, holds .* ZZ_KEY"):
            dump(env)
    assert secret.encode() in dump({"OTHER": secret}).shared[0].data


@pytest.mark.parametrize("held", [{"password": "swordfish"}, "pwd=swordfish", "db://a:swordfish@b"])
def test_a_plain_word_is_a_secret_where_its_label_says_so(monkeypatch, held):
    monkeypatch.setenv("ZZ_PASSWORD", "swordfish")
    with pytest.raises(UsageError, match="ZZ_PASSWORD"):
        CallPickler(guard=PrivateValues({}).check_script).dump(lambda: held, ())


SCRIPT_HOLDERS = {
    "HELD = {'headers': [('Authorization', KEY)]}": "HELD",
    "HELD = argparse.Namespace(key=KEY)": "HELD",
    "class Config: HELD = KEY": "Config",
    "class Config: HELD = staticmethod(functools.partial(str, KEY))": "Config",
    "@dataclass\nclass Config: key: str\nHELD = Config(KEY)": "HELD",
    "@dataclass(slots=True)\nclass Config: key: str\nHELD = Config(KEY)": "HELD",
    "HELD = [KEY]; HELD += [HELD] * 1000": "HELD",
    "HELD = [*map(str, range(50_000)), KEY]": "HELD",
    "HELD = 'text ' * 50_000 + KEY": "HELD",
    "HELD = {KEY.encode()}": "HELD",
    "HELD = functools.partial(print, KEY)": "HELD",
    "HELD = urllib.request.Request('http://localhost', headers={'Key': KEY})": "HELD",
    "class Keys(enum.Enum): HELD = KEY": "Keys",
    "HELD = numpy.array([KEY])": "HELD",
    "HELD = types.ModuleType('made'); HELD.key = KEY": "HELD",
    "HELD = KEY\ndef inner(): return HELD\nOUTER = [inner]": "OUTER",
}


def test_a_secret_variable_is_found_inside_a_scripts_values(tmp_path, monkeypatch):
    monkeypatch.setenv("ZZ_KEY", "hush-hush-hush")
    script = "import argparse, enum, functools, numpy, types, urllib.request\n"
    script += "from dataclasses import dataclass\nKEY = os.environ['ZZ_KEY']\n"
    for setup, name in SCRIPT_HOLDERS.items():
        script += f"{setup}\n{refusal(f'submit(lambda: bool({name}))')}"
    answers = captured(tmp_path, script).answers()
    assert [one.split(",")[0] for one in answers] == ["HELD"] * len(SCRIPT_HOLDERS)


def test_a_script_that_gives_no_secret_away_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("ZZ_SORT_KEY", "customer_id")
    monkeypatch.setenv("ZZ_MAX_TOKENS", "10000000")
    monkeypatch.setenv("ZZ_TOKEN_CACHE_DIR", "/data/cache")
    monkeypatch.setenv("ZZ_PASSWORD", "password")
    monkeypatch.setenv("ZZ_API_KEY", "hush-hush-hush")
    script = dedent("""
        class Careful:
            def __getstate__(self): return {"key": None}
            @staticmethod
            def check_password(password): return password
        careful = Careful()
        careful.key = os.environ["ZZ_API_KEY"]
        customer_id, OUT, TOPIC = 7, "/data/cache/out", "password reset"
        def run():
            "Gives the customer_id."
            return customer_id, OUT, TOPIC, careful.key
        ROWS = [{"customer_id": "10000000"}]
        submit(run), submit(lambda key: len(ROWS) + len(key), os.environ["ZZ_API_KEY"])
    """)
    ran, counted = captured(tmp_path, script).answers()
    assert (ran, counted) == ([7, "/data/cache/out", "password reset", None], 15)


@pytest.mark.parametrize("value", ["'Use ' + KEY", "('me', KEY)", "numpy.array([KEY])"])
def test_a_literal_does_not_stand_in_for_a_value_that_holds_more_than_a_secret(
    tmp_path, monkeypatch, value
):
    monkeypatch.setenv("ZZ_PASSWORD", "swordfish")
    script = dedent(f"""
        import numpy
        _capture = _Capture((), None, dict(ZZ_PASSWORD=None), keyed=True)
        KEY = os.environ["ZZ_PASSWORD"]
        mine.PROMPT = {value}
    """)
    mine = "PROMPT = 'old'\ndef get(): return PROMPT"
    [refused] = captured(tmp_path, script + refusal("submit(mine.get)"), mine).answers()
    assert "mine.PROMPT holds the environment variable ZZ_PASSWORD" in refused


def test_a_secret_that_the_top_level_puts_in_an_object_is_neither_sent_nor_missed(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ZZ_KEY", "hush-hush-hush")
    mine = """
from urllib.request import Request
MADE = Request("http://localhost", os.getenv("ZZ_KEY"))
SET, CALLED, PLAIN = Request("http://localhost"), Request("http://localhost"), Request("http://a")
SET.headers["Key"] = "Bearer " + os.environ.get("ZZ_KEY", "")
CALLED.headers.update(Key=os.getenv("ZZ_KEY"))
CODED = {}
CODED["Key"] = os.getenv("ZZ_KEY", "").encode().hex()
LOG = __import__("logging").getLogger()
LOG.debug("a key: %s", bool(os.getenv("ZZ_KEY")))
if __name__ == "__main__": PLAIN.add_header("Key", os.environ["ZZ_KEY"])
def coded(): return CODED
def one_coded(): return CODED["Key"]
def made(): return MADE.data
def set(): return SET.headers
def called(): return CALLED.headers
def plain(): return LOG.name and PLAIN.host"""
    calls = ("coded", "one_coded", "made", "set", "called", "plain")
    script = "".join(refusal(f"submit(mine.{one})") for one in calls)
    *refused, plain = captured(tmp_path, script, mine).answers()
    assert all("the environment variable ZZ_KEY" in one for one in refused)
    assert plain == "a"


def test_a_module_does_not_send_a_secret_that_it_read_from_a_variables_file(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hush-hush-hush")
    monkeypatch.setenv("ZZ_TOKEN_FILE", str(tmp_path / "token"))
    mine = "HEADER = open(os.environ['ZZ_TOKEN_FILE']).read()\ndef get(): return HEADER"
    [answer] = captured(tmp_path, refusal("submit(mine.get)"), mine).answers()
    assert "holds the environment variable ZZ_TOKEN_FILE" in answer


def test_a_variable_or_an_ignored_setting_is_neither_sent_nor_missed(tmp_path, monkeypatch):
    monkeypatch.setenv("ZZ_MODE", "hush-hush-hush")
    monkeypatch.setenv("ZZ_SIZE", "10")
    mine = """
HELD, SIZE, URL = os.getenv("ZZ_MODE"), int(os.getenv("ZZ_SIZE", 1)), ""
try: from local import URL
except ImportError: pass
def read(): return os.environ.get("ZZ_MODE", "default")
def held(): return HELD
def url(): return URL
def fine(): return SIZE, os.getenv("ZZ_UNSET", "default"), bool(os.environ["PATH"])"""
    calls = ("mine.read", "lambda: os.getenv('ZZ_MODE')", "os.getenv, 'ZZ_MODE'")
    script = "".join(refusal(f"submit({one})") for one in (*calls, "mine.held", "mine.url"))
    files = {".gitignore": "local.py", "local.py": "URL = 'db://hush'"}
    found = captured(tmp_path, script + "submit(mine.fine)", mine, **files)
    monkeypatch.delenv("ZZ_SIZE")
    *variables, url, fine = found.answers()
    assert ["the environment variable ZZ_MODE" in one for one in variables] == [True] * 4
    assert "mine.URL holds a value of local" in url
    assert fine == [10, "default", True]
    assert b"hush" not in pickle.dumps(found.calls)


def test_a_secret_stays_at_home_however_the_import_reshapes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ZZ_PASSWORD", "hush")
    monkeypatch.setenv("ZZ_URL", "db://me:hush@host")
    mine = """
from urllib.parse import urlsplit
from settings import SHORT
PART = urlsplit(os.getenv("ZZ_URL", "")).password
CODED = {"auth": SHORT and os.environ["ZZ_PASSWORD"].encode().hex(), "n": int("10")}
N = CODED["n"]
def short(): return SHORT
def part(): return PART
def coded(): return CODED["auth"]
def fine(): return CODED["n"], N"""
    files = {
        "settings.py": "import os\nRAW = os.getenv('ZZ_PASSWORD', '')\nSHORT = RAW.strip()",
        "whole.py": "import os\nALL = dict(os.environ)\ndef f(): return len(ALL)",
    }
    calls = ("mine.short", "mine.coded", "mine.part")
    script = "".join(refusal(f"submit({one})") for one in calls) + "submit(mine.fine)\n"
    script += "os.environ.clear(); os.environ['ZZ_HOST'] = 'hush.internal'; import whole\n"
    found = captured(tmp_path, script + refusal("submit(whole.f)"), mine, **files)
    short, coded, part, fine, whole = found.answers()
    assert "mine.SHORT holds the environment variable ZZ_PASSWORD" in short
    assert "mine.CODED.auth holds the environment variable ZZ_PASSWORD" in coded
    assert "mine.PART holds the environment variable ZZ_URL" in part
    assert "whole.ALL holds the environment variable ZZ_HOST" in whole
    assert fine == [10, 10]


def test_env_decides_a_global_that_the_import_reads_from_the_environment(tmp_path, monkeypatch):
    mine = """
MODE = os.getenv("ZZ_MODE", "slow")
class Run: STEPS = int(os.environ.get("ZZ_STEPS", 1))
def f(): return MODE, Run.STEPS"""
    env = {"ZZ_MODE": "fast", "ZZ_STEPS": "10"}
    script = f"_capture = _Capture((), None, {env}, keyed=True); submit(mine.f)"
    found = captured(tmp_path, script, mine)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert found.answers() == [["fast", 10]]


def test_a_worker_finds_its_own_device_and_process(tmp_path):
    devices = """
import os
def is_available(): return os.getcwd().endswith("node")
DEVICE = "cuda" if is_available() else "cpu"
if DEVICE == "cuda": BATCH = 64
else: BATCH = 8
PID = os.getpid()"""
    mine = "from devices import *\nfrom devices import DEVICE\n"
    mine += "def f(): return DEVICE, BATCH, PID == os.getpid()"
    found = captured(tmp_path, "submit(mine.f)", mine, **{"devices.py": devices})
    assert found.answers() == [["cuda", 64, True]]


def test_a_flag_for_work_done_once_travels_only_with_what_the_work_made(tmp_path):
    mine = """
import csv, sqlite3
DB, TABLE, IS_OPEN, IS_REGISTERED, IS_LOADED = None, None, False, False, False
def query():
    global DB, IS_OPEN
    if not IS_OPEN:
        DB, IS_OPEN = sqlite3.connect(":memory:"), True
    return DB.execute("select 10").fetchone()[0]
def parse():
    global IS_REGISTERED
    if not IS_REGISTERED:
        csv.register_dialect("mine", delimiter=";")
        IS_REGISTERED = True
    return int(next(csv.reader(["1;10"], "mine"))[1])
def table(n=1):
    global TABLE, IS_LOADED
    if not IS_LOADED:
        TABLE, IS_LOADED = [n], True
    return TABLE[0]
class Store:
    def __init__(self): self.db, self.is_open = None, False
    def query(self):
        if not self.is_open:
            self.db = sqlite3.connect(":memory:")
            self.is_open = True
        return self.db.execute("select 10").fetchone()[0]
STORE = Store()
def stored(): return STORE.query()"""
    script = "mine.table(10)\nfor f in mine.query, mine.parse, mine.table, mine.stored:\n"
    assert captured(tmp_path, script + "  f(); submit(f)", mine).answers() == [10] * 4


def test_a_global_that_does_not_unpickle_is_the_imports_unless_it_has_changed(tmp_path):
    mine = """
class Failure(Exception):
    def __init__(self, code, text): super().__init__(text); self.code = code
class Settings:
    def __init__(self): self.given = {"n": 10}
    def __getattr__(self, name): return self.__dict__["given"][name]
FAILURES, SETTINGS = {"full": Failure(10, "full")}, Settings()
def code(name): return FAILURES[name].code
def setting(): return SETTINGS.n"""
    script = "submit(mine.code, 'full'), submit(mine.setting)\n"
    script += "mine.FAILURES['full'].code = 20; submit(mine.code, 'full')"
    code, setting, changed = captured(tmp_path, script, mine).answers()
    assert (code, setting) == (10, 10)
    assert "mine.FAILURES differs from what the import makes, and does not unpickle" in changed


def test_a_large_global_that_changes_in_place_between_rounds_is_sent_again(tmp_path):
    mine = "import numpy\nWEIGHTS = numpy.zeros(200_000)\ndef f(): return int(WEIGHTS[-1])"
    script = "submit(mine.f); mine.WEIGHTS += 10; submit(mine.f); submit(mine.f)"
    found = captured(tmp_path, script, mine)
    assert found.keys[0] != found.keys[1] == found.keys[2]
    assert found.answers() == [0, 10, 10]


def test_a_cache_is_emptied_when_a_global_that_it_reads_changes_and_only_then(tmp_path):
    mine = """
import functools
@functools.lru_cache
def unrelated(): return 0
nameless = functools.cache(functools.partial(int, "0"))
def f(): return config.cached() + unrelated() + nameless(), unrelated.cache_info().hits"""
    script = "for n in 10, 20, 1: config.SCALE = n; submit(lambda: config.SCALE); submit(mine.f)"
    assert captured(tmp_path, script, mine).answers()[1::2] == [[10, 0], [20, 1], [1, 2]]


def test_attributes_and_handlers_that_a_function_gains_between_calls_are_seen(tmp_path):
    script = "from config import one, size\nf = lambda: getattr(one, 'level', 1) + size(0)\n"
    script += "submit(f); one.level = 10; submit(f); size.register(int, lambda _: 10); submit(f)"
    found = captured(tmp_path, script)
    assert found.answers() == [2, 11, 20] and len(set(found.keys)) == 3


def test_a_credential_from_a_file_stays_at_home_and_words_travel(tmp_path):
    values = [
        {"db": {"password": "hunter2"}},
        [{"apiKey": "abc"}],
        {"dsn": "postgres://me:hunter2@db/main"},
        {"hf_token": "hf_0123456789abcdef\n"},
        {"pad_token": "<|endoftext|>", "key": "customer_id", "password": ""},
    ]
    script = f"for config.LOADED in {values!r}:\n"
    script += indent(refusal("submit(mine.f)"), "  ")
    script += "config.LOADED = config.Settings(token='0123456789abcdef')\n"
    script += refusal("submit(mine.f)")
    found = captured(tmp_path, script, "def f(): return repr(config.LOADED)")
    said = "config.LOADED holds what looks like a secret, in {!r}".format
    names = ("password", "apiKey", "dsn", "hf_token")
    assert found.answers() == [*map(said, names), repr(values[-1]), said("token")]
