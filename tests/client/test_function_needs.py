"""The user's modules, the packages and the stable key that a pool's calls lead to."""

import importlib
import os
import shutil
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import version

import pytest

from askmesh.client.needs import sources
from askmesh.client.needs.needs import CallNeeds
from askmesh.client.needs.private_values import PrivateValues
from askmesh.errors import UsageError
from askmesh.protocol.packs import unpack_files
from tests.support.pickled_calls import Captured, write_files

CLOUDPICKLE = f"cloudpickle=={version('cloudpickle')}"


def distribution(name, number, files, requires=(), local=False):
    info = f"{name}-{number}.dist-info"
    lines = [f"Name: {name}", f"Version: {number}", *(f"Requires-Dist: {r}" for r in requires)]
    return {
        **files,
        f"{info}/METADATA": "\n".join(lines),
        f"{info}/RECORD": "".join(f"{file},,\n" for file in files),
        **({f"{info}/direct_url.json": "{}"} if local else {}),
    }


@pytest.fixture
def site(tmp_path, monkeypatch):
    wanted = ["zz_base[fast]", "zz_unused; extra == 'dev'", "zz_unused; python_version < '3'"]
    files = {
        **distribution("zz_torch", "2.5.0+cpu", {"zz_tensors/__init__.py": ""}, wanted),
        **distribution("zz_base", "1.1", {"zz_base.py": ""}, ["zz_fast; extra == 'fast'"]),
        **distribution("zz_fast", "3", {"zz_fast.py": ""}),
        **distribution("zz_unused", "1", {"zz_unused.py": ""}),
        **distribution("zz_cloud_a", "1", {"zz_cloud/sub/a/__init__.py": ""}),
        **distribution("zz_cloud_b", "2", {"zz_cloud/sub/b/__init__.py": ""}),
        **distribution("zz_built", "1", {f"zz_built{EXTENSION_SUFFIXES[0]}": ""}, local=True),
    }
    write_files(tmp_path / "site", files)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


def test_the_modules_that_the_code_reaches_travel_and_no_others(tmp_path):
    sent = {
        "helper.py": """
            from typing import TYPE_CHECKING
            from askmesh import Client
            if TYPE_CHECKING:
                import unreached, numpy
            try:
                import zz_not_installed
            except ImportError:
                pass
            def total():
                import askmesh.joblib
                from shop.prices import price
                return price()
            if __name__ == "__main__":
                import unreached
        """,
        "shop/__init__.py": "__all__ = ['starred']",
        "shop/starred.py": "N = 2",
        "shop/prices.py": """
            from importlib.resources import files
            from . import *
            from .space.tax import TAX
            def price(): return int((files("shop") / "data/n.txt").read_text()) * starred.N + TAX
        """,
        "shop/space/tax.py": "TAX = 1",
        "shop/data/n.txt": "20",
        "shop/big.csv": "x" * (2 << 20),
    }
    kept = {
        ".gitignore": "*.key\nprivate/",
        "private/__init__.py": "TOKEN = 'secret'",
        **dict.fromkeys(("shop/.env", "shop/a.key", "shop/other.py", "unreached.py", "a.txt"), ""),
    }
    asks = "from importlib.metadata import version\nV = version('zz-mine')"
    write_files(tmp_path / "site", distribution("zz_mine", "4.2", {"zz_mine.py": asks}, local=True))
    script = """
        import helper
        def late():
            import zz_mine
            return zz_mine.V
        def hidden():
            import private
        submit(helper.total), submit(late), submit(hidden), submit(lambda: helper.Client())
    """
    captured = Captured(tmp_path, script, sent | kept, path=[tmp_path / "site"])
    others = {"zz_mine.py", "zz_mine.dist-info/METADATA", "private/__init__.py"}
    assert set(captured.files) == set(sent) | others
    assert "secret" not in captured.files["private/__init__.py"]
    assert captured.environment.requirements == (CLOUDPICKLE,)
    total, late, hidden, client = captured.answers()
    assert (total, late) == (41, "4.2")
    assert "git ignores the module private" in hidden
    assert "askmesh.Client cannot be used on a node" in client


PLUGIN_NAMES = {
    "listed": "[one.name for one in __import__('pkgutil').iter_modules(plugins.__path__)]",
    "globbed": "sorted(one.stem for one in Path(plugins.__path__[0]).glob('[a-z]*.py'))",
}


@pytest.mark.parametrize("names", PLUGIN_NAMES)
@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("is_in_script", [True, False])
def test_code_that_picks_its_modules_as_it_runs_finds_them_all(
    tmp_path, names, has_init, is_in_script
):
    loader = f"""
        import importlib
        from pathlib import Path
        from app import plugins
        def run():
            names = {PLUGIN_NAMES[names]}
            return [importlib.import_module("app.plugins." + name).N for name in names]
    """
    files = {"app/plugins/one.py": "N = 1", "app/plugins/two.py": "from shared import N"}
    files |= {"app/core.py": loader, "shared.py": "N = 2", "unreached.py": ""}
    files |= dict.fromkeys(["app/__init__.py", "app/plugins/__init__.py"] * has_init, "")
    start = loader if is_in_script else "\n        from app.core import run"
    captured = Captured(tmp_path, f"{start}\n        submit(run)", files)
    assert captured.answers() == [[1, 2]]
    assert "unreached.py" not in captured.files


SETUP_LINES = {
    "pkgutil": "import pkgutil",
    "finder": "import pkgutil as finder",
    "runner": "import runpy as runner",
    "run_path": "run_path = 'runs/7'\ndef resolve_name(): return ''",
}


@pytest.mark.parametrize(
    ("expression", "is_picking"),
    [
        ("[one.name for one in pkgutil.iter_modules(app.__path__)]", True),
        ("importlib.import_module(app.__name__ + '.data').__name__", True),
        ("pkgutil.resolve_name(app.__name__ + '.data:__name__')", True),
        ("importlib.import_module('.data', app.__name__).__name__", True),
        ("list(map(importlib.import_module, [app.__name__]))", True),
        ("importlib.util.module_from_spec(importlib.util.find_spec(app.__name__))", True),
        ("finder.resolve_name(app.__name__)", True),
        ("runner.run_module(app.__name__)", True),
        ("importlib.util.find_spec(app.__name__) and 1", False),
        ("app.__name__ + run_path + resolve_name()", False),
        ("pkgutil.get_data('app', 'data.py') and 1", False),
        ("importlib.metadata.version('cloudpickle')", False),
    ],
)
@pytest.mark.parametrize("is_in_script", [True, False])
def test_only_code_that_picks_modules_sends_more_and_none_of_those_stops_it(
    tmp_path, expression, is_picking, is_in_script
):
    code = f"import app.data, importlib.metadata\ndef run(): return {expression}\n"
    code += "".join(line for name, line in SETUP_LINES.items() if name in expression)
    files = {
        "app/__init__.py": "__path__.append('absent')",
        "app/data.py": "1",
        "app/core.py": code,
    }
    files |= {"app/gui.py": "1", f"app/fast{EXTENSION_SUFFIXES[0]}": ""}
    start = code if is_in_script else "from app.core import run"
    sent = Captured(tmp_path, f"{start}\nsubmit(run)", files).files
    assert ("app/gui.py" in sent, "is compiled" in sent.get("app/fast.py", "")) == (is_picking,) * 2


def test_a_module_that_a_constant_names_travels(tmp_path):
    core = """
        from importlib import import_module as _import_module
        from importlib.util import find_spec
        def run(): return bool(find_spec("extras")), _import_module("helper").N
    """
    files = {"core.py": core, "extras.py": "", "helper.py": "N = 7"}
    assert Captured(tmp_path, "from core import run\nsubmit(run)", files).answers() == [[True, 7]]


def test_packages_are_pinned_and_their_dependencies_constrained(site):
    needs = CallNeeds(["zz-elsewhere>=2"])
    needs.add(frozenset({"zz_tensors.nn", "json"}))
    needs.add(frozenset({"zz_cloud.sub.a", "zz_absent"}))
    grown = needs.environment
    assert grown.python == f"3.{sys.version_info.minor}"
    assert grown.requirements == (
        CLOUDPICKLE,
        "zz-cloud-a==1",
        "zz-elsewhere>=2",
        "zz-torch==2.5.0",
    )
    assert grown.constraints == ("zz-base==1.1", "zz-fast==3")
    needs.add(frozenset({"zz_tensors"}))
    assert needs.environment is grown
    assert needs.modules == b""


def test_a_version_that_the_user_names_outranks_the_installed_one(site):
    needs = CallNeeds(["zz-torch==2.6"])
    needs.add(frozenset({"zz_tensors"}))
    assert needs.environment.requirements == (CLOUDPICKLE, "zz-torch==2.6")
    assert needs.environment.constraints == ()
    with pytest.raises(UsageError, match="not from an address or a path"):
        CallNeeds(["./mine"])


def test_a_compiled_module_of_the_users_must_come_from_the_index(site):
    with pytest.raises(UsageError, match="zz_built is compiled"):
        CallNeeds().add(frozenset({"zz_built"}))
    needs = CallNeeds(["zz-built"])
    needs.add(frozenset({"zz_built"}))
    assert needs.environment.requirements == (CLOUDPICKLE, "zz-built")


def test_a_reloaded_module_is_sent_again(site, monkeypatch):
    write_files(site, {"zz_edited.py": "N = 1"})
    module, needs = importlib.import_module("zz_edited"), CallNeeds()
    needs.add(frozenset({"zz_edited"}))
    write_files(site, {"zz_edited.py": "N = 22"})
    importlib.reload(module)
    needs.add(frozenset({"zz_edited"}))
    del sys.modules["zz_edited"]
    assert unpack_files(needs.modules) == {"zz_edited.py": b"N = 22"}


def test_a_key_changes_with_what_the_call_reaches_and_with_nothing_else(tmp_path):
    script = """
        import dataclasses, enum, typing, helper, zz_lib
        from cloudpickle.cloudpickle import _get_or_create_tracker_id as class_id
        T, K = typing.TypeVar("T"), 1
        class Color(enum.Enum):
            RED = "red"
        @dataclasses.dataclass(frozen=True)
        class Box(typing.Generic[T]):
            item: T
            def size(self): return 10
        def same(boxes, words): return [one in {"a", "b", "c"} for one in words], Color.RED
        submit(same, {Color.RED, frozenset("abc")}, set("abcdef"))
        submit(lambda: K), submit(len, {Box("a"), Box("b"), Box("c")}), submit(helper.f)
        submit(lambda: zz_lib), submit(print, class_id(Box))
    """

    def keys(name, script, helper, number, seed):
        write_files(tmp_path / name / "site", distribution("zz_lib", number, {"zz_lib.py": ""}))
        files = {"helper.py": "def f(): import deep", "deep.py": helper}
        return Captured(tmp_path / name, script, files, [tmp_path / name / "site"], seed).keys

    first = keys("first", script, "N = 1", "1", seed=1)
    assert keys("moved", "\n\n" + script, "N = 1", "1", seed=2) == first
    edited = script.replace('"T"), 1', '"T"), 2').replace("return 10", "return 11")
    changed = keys("changed", edited, "N = 2", "2", seed=3)
    assert [one == other for one, other in zip(first, changed, strict=True)] == [True] + [False] * 5


def test_a_link_gives_away_no_ignored_module_and_no_neighbour_of_its_target(site, tmp_path):
    write_files(site, {".gitignore": "zz_settings.py", "zz_linked/own.txt": "sent"})
    write_files(tmp_path / "vault", dict.fromkeys(("live.py", "token.txt"), "secret = 1"))
    write_files(tmp_path / "vault", {"empty.py": ""})
    (site / "zz_settings.py").symlink_to(tmp_path / "vault/live.py")
    (site / "zz_linked/__init__.py").symlink_to(tmp_path / "vault/empty.py")
    needs = CallNeeds()
    needs.add(frozenset({"zz_settings", "zz_linked"}))
    assert b"secret" not in needs.modules
    assert unpack_files(needs.modules)["zz_linked/own.txt"] == b"sent"


def test_a_link_to_a_data_file_travels_only_if_that_file_does(site):
    write_files(site, {"zz_data/__init__.py": "", "zz_data/v2": "2", "zz_data/.env": "", "out": ""})
    for name, target in {"latest": "v2", "hidden": ".env", "outside": "../out"}.items():
        (site / "zz_data" / name).symlink_to(target)
    needs = CallNeeds()
    needs.add(frozenset({"zz_data"}))
    assert unpack_files(needs.modules) == {
        "zz_data/__init__.py": b"",
        "zz_data/v2": b"2",
        "zz_data/latest": b"2",
    }


def test_a_data_file_that_holds_a_secret_variable_goes_with_no_call(site, monkeypatch):
    monkeypatch.setenv("ZZ_KEY", "hush-hush-hush")
    files = {
        "zz_data/__init__.py": "",
        "zz_data/app.ini": "key = hush-hush-hush",
        "zz_other.py": "",
    }
    write_files(site, files)
    needs = CallNeeds(check_data=PrivateValues({}).check_data_files)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"data file zz_data/app.ini holds .* ZZ_KEY"):
            needs.add(frozenset({"zz_data"}))
    needs.add(frozenset({"zz_other"}))
    assert list(unpack_files(needs.modules)) == ["zz_other.py"]
    allowed = CallNeeds(check_data=PrivateValues({"ZZ_KEY": "hush-hush-hush"}).check_data_files)
    allowed.add(frozenset({"zz_data"}))
    assert "zz_data/app.ini" in unpack_files(allowed.modules)
    (site / "zz_data/app.ini").write_text("key =")
    needs.add(frozenset({"zz_data"}))
    assert unpack_files(needs.modules)["zz_data/app.ini"] == b"key ="


def test_data_past_the_limits_is_refused_by_name(site, monkeypatch):
    write_files(site, dict.fromkeys(("zz_data/__init__.py", "zz_data/huge", "zz_data/b"), ""))
    monkeypatch.setattr(sources, "MAX_DATA_FILES", 1)
    with pytest.raises(UsageError, match=r"1 files; the most are in .*zz_data"):
        CallNeeds().add(frozenset({"zz_data"}))
    os.truncate(site / "zz_data/huge", sources.MAX_DATA_BYTES + 1)
    with pytest.raises(UsageError, match=r"256 MiB; the largest is .*zz_data/huge"):
        CallNeeds().add(frozenset({"zz_data"}))


def test_a_new_pool_sees_a_package_that_was_upgraded(site):
    def requirements(number):
        write_files(site, distribution("zz_moving", number, {"zz_moving.py": ""}))
        os.utime(site, (int(number), int(number)))  # as two installs never share a clock tick
        importlib.invalidate_caches()
        needs = CallNeeds()
        needs.add(frozenset({"zz_moving"}))
        shutil.rmtree(site / f"zz_moving-{number}.dist-info")
        return needs.environment.requirements

    assert [requirements(number)[1] for number in "12"] == ["zz-moving==1", "zz-moving==2"]
