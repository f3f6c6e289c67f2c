"""Plans beside JAX's persistent cache. A new `fuse` after `clear_caches` stands for a new start."""

import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, normal
from jax.experimental.compilation_cache import compilation_cache

import jaxfuse
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.cost.model import Estimate
from jaxfuse.planner import cache

ARGS = normal(64, 1024) / 8, normal(512, 64)
LIMIT = 3 << 19


def step(w, x):
    return w - jax.grad(lambda w: jnp.sin(x @ w).sum())(w)


@pytest.fixture
def entries(tmp_path):
    """Turns JAX's cache on, and gives a function that lists the plans in it."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "café"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def update(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    update(settings)
    yield lambda: sorted(tmp_path.glob("café/jaxfuse/*"))
    update(before)


def start(fun=step, args=ARGS, **options):
    own = lambda *args: fun(*args)  # Traced and compiled anew.
    return jaxfuse.fuse(own, **{"memory_limit": LIMIT, "strict": True} | options).lower(*args)


def without_a_search():
    return mock.patch.object(Estimate, "__init__", side_effect=AssertionError("an estimate"))


@pytest.mark.parametrize("limit", [LIMIT, "least"])
def test_a_second_start_reads_one_compilation_from_the_cache(entries, limit, caplog):
    first = start(memory_limit=limit)
    with (
        without_a_search(),
        jax.log_compiles(),
        caplog.at_level(logging.DEBUG, "jax._src.compiler"),
    ):
        second = start(memory_limit=limit)
        compiled = second.compile()
    assert second.as_text() == first.as_text() and len(entries()) == 1
    assert caplog.text.count("Finished XLA compilation") == caplog.text.count("cache hit") == 1
    assert peak_bytes(compiled) <= LIMIT
    assert_same(compiled(*ARGS), jax.jit(step)(*ARGS))


def test_nothing_is_written_unless_the_user_turned_the_cache_on(entries):
    with jax._src.config.enable_compilation_cache(False):
        start()
    assert not entries()


def test_the_report_of_a_cached_plan_is_the_first_ones(entries):
    first, second = (str(jaxfuse.fuse(step, memory_limit=LIMIT).explain(*ARGS)) for _ in range(2))
    assert first == second and "tiles" in second


@pytest.mark.parametrize(
    "change",
    [
        {"fun": lambda w, x: w - jax.grad(lambda w: jnp.cos(x @ w).sum())(w)},
        {"fun": lambda w, x: step(w, x) * 2},
        {"args": (ARGS[0], ARGS[1][:500])},
        {"args": jax.device_put(ARGS, jax.devices()[1])},
        {"memory_limit": LIMIT - 1},
        {"donate": True},
        {"passes": [jaxfuse.TileRows(16)]},
        {"compiler_options": {"xla_embed_ir_in_executable": True}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_program_device_or_option_has_its_own_entry(entries, change):
    start(), start(**change)
    assert len(entries()) == 2


@pytest.mark.parametrize("module", [jax, cache.jaxlib])
def test_another_version_has_its_own_entry(entries, module):
    start()
    with mock.patch.object(module, "__version__", "9.9.9"):
        start()
    assert len(entries()) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda own, other: own[: len(own) // 2],
        lambda own, other: b"",
        lambda own, other: b"\xff\xfe" + own,
        lambda own, other: b"[1, 2]",
        lambda own, other: own.replace(b"actions", b"actionz"),
        lambda own, other: other,
    ],
    ids=["cut off", "empty", "no text", "other JSON", "altered", "of another step"],
)
def test_a_spoilt_entry_is_ignored_and_replaced(entries, spoil):
    start(memory_limit="least")
    other = entries()[0].read_bytes()
    entries()[0].unlink()
    expected, [path] = start().as_text(), entries()
    own = path.read_bytes()
    path.write_bytes(spoil(own, other))
    assert start().as_text() == expected and path.read_bytes() == own


@pytest.mark.parametrize("stale", ["no longer applies", "no longer fits"])
def test_a_stale_plan_is_searched_for_again(entries, stale):
    write = cache.PlanCache.write

    def write_stale(self, entry):
        idle = jaxfuse.transforms.recompute.across.SegmentLoops()
        write(self, cache.Entry(cache.Plan((idle,) * ("applies" in stale)), entry.peak))

    with mock.patch.object(cache.PlanCache, "write", write_stale):
        expected = start().as_text()
    assert start().as_text() == expected
    with without_a_search():
        assert start().as_text() == expected


def test_writers_do_not_collide(entries):
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: start().as_text(), range(4)))
    with without_a_search():
        assert texts == {start().as_text()} and len(entries()) == 1


def test_a_folder_that_cannot_be_written_only_costs_the_search(entries, tmp_path):
    (tmp_path / "café").mkdir(exist_ok=True)
    (tmp_path / "café" / "jaxfuse").write_text("a file is in the way")
    assert peak_bytes(start().compile()) <= LIMIT


def test_a_pass_of_the_users_runs_on_every_start(entries):
    own = mock.Mock(spec=["run"], run=mock.Mock(side_effect=lambda jaxpr, context: jaxpr))
    for _ in range(2):
        own.run.reset_mock()
        start(passes=[own])
        assert own.run.called and not entries()
