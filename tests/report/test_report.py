import dataclasses
import json
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compiler_that_refuses, normal
from jax import lax
from jax.experimental import topologies
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure

import jaxfuse
from jaxfuse.cost.compiled import peak_bytes

MARKUP = "<script>alert('$x^$ & y')</script>"


def step(params, x):
    grads = jax.grad(lambda p: jnp.sin(x @ p[MARKUP]).cumsum(1).mean())(params)  # <b>$
    return jax.tree.map(jnp.subtract, params, grads)


@dataclasses.dataclass(frozen=True)
class Grumble:
    def run(self, jaxpr, context):
        for _ in range(200):
            context.declined(f"too {MARKUP}", jaxpr.eqns[0], hint="try less")
        return jaxpr


@pytest.fixture(scope="module")
def args():
    return {MARKUP: normal(8, 512)}, normal(256, 8)


@pytest.fixture(scope="module")
def report(args):
    passes = [jaxfuse.TileRows(8), Grumble(), jaxfuse.ChainUpdates()]
    return jaxfuse.fuse(step, passes=passes, donate=True, strict=True).explain(*args)


def test_figures_come_from_the_compiled_programs_and_nothing_is_donated(report, args):
    data = json.loads(json.dumps(report.to_dict()))
    assert data == report.to_dict() and data["version"] == 1
    baseline = jax.jit(step, donate_argnums=0).lower(*args).compile()
    assert data["jit"]["peak_bytes"] == peak_bytes(baseline) > data["fuse"]["peak_bytes"]
    assert data["fuse"]["flops"] == pytest.approx(data["jit"]["flops"], rel=0.05)
    assert not args[0][MARKUP].is_deleted()


def test_text_merges_equal_findings_and_fits_a_screen(report):
    text = str(report)
    assert text.count(f"too {MARKUP}") == 1 and "(200 times)" in text and "hint: try less" in text
    assert f"test_report.py:{step.__code__.co_firstlineno + 1}: grads = " in text
    assert "Nothing to do: ChainUpdates" in text and "(estimated)" in text
    assert len(text.splitlines()) < 40


def test_names_and_source_lines_stay_text_in_html(report):
    root = ElementTree.fromstring(report._repr_html_())
    assert {node.tag for node in root.iter()} == {"div", "span", "table", "tr", "th", "td"}
    assert f"too {MARKUP}" in "".join(root.itertext())


def test_plot_draws_both_programs_and_keeps_names_as_text():
    fun = lambda x: jnp.sin(x @ x) @ x
    fun.__name__ = MARKUP
    figure = jaxfuse.fuse(fun).explain(normal(8, 8)).plot(Figure().subplots())
    figure.draw_without_rendering()
    assert len(figure.axes[0].lines) == 2 and MARKUP in figure.axes[0].get_title()


@pytest.mark.parametrize("fun", [lambda x: x, lambda x: None])
def test_takes_shapes_and_empty_programs(fun):
    assert "peak memory" in str(jaxfuse.fuse(fun).explain(jax.ShapeDtypeStruct((3,), jnp.float32)))


def test_what_a_loop_holds_counts_for_each_trip(mesh):
    def looped(x):
        return lax.scan(lambda c, _: (2 * jnp.sin(lax.psum(c, "d")), None), x, length=5)[0]

    fun = jax.shard_map(looped, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)
    figures = jaxfuse.fuse(fun, passes=()).explain(normal(4, 16)).to_dict()["jit"]
    assert figures["collectives"] == {"all-reduce": 5} and figures["collectives_in_loops"] == 5
    assert figures["collective_bytes"] == 5 * 16 * 4 and figures["launches"] >= 5


def test_explains_for_gpus_that_are_not_there_but_does_not_run_on_them(h100s):
    rows = NamedSharding(h100s(8), P("d"))
    fused = jaxfuse.fuse(lambda x: x.sum(0), in_shardings=rows)
    data = fused.explain(jax.ShapeDtypeStruct((16, 4), jnp.float32)).to_dict()
    assert (data["platform"], data["devices"]) == ("gpu", 8)
    assert data["fuse"]["collectives"] == {"all-reduce": 1}
    with pytest.raises(jaxfuse.JaxfuseError, match="can't run on offline_devices"):
        fused(np.ones((16, 4), np.float32))


def test_offline_devices_names_the_known_models_and_the_missing_compiler(monkeypatch):
    with pytest.raises(ValueError, match="known models are: a100, h100"):
        jaxfuse.offline_devices("h1000")
    with pytest.raises(ValueError, match="count must be"):
        jaxfuse.offline_devices("h100", 0)

    def absent(*args, **kwargs):
        raise RuntimeError("no compiler for cuda")

    monkeypatch.setattr(topologies, "get_topology_desc", absent)
    with pytest.raises(jaxfuse.JaxfuseError, match=r"pip install .*cuda13"):
        jaxfuse.offline_devices(" H100", 3)


@pytest.mark.parametrize("refused", [["jit"], ["jit", "fuse"]])
def test_a_program_that_the_compiler_refuses_is_reported(report, args, refused):
    usual = report.to_dict()
    with compiler_that_refuses(usual[refused[-1]]["peak_bytes"] - 1):
        report = jaxfuse.fuse(step, passes=[jaxfuse.TileRows(8)], donate=True).explain(*args)
    data = json.loads(json.dumps(report.to_dict()))
    legend = [line.get_label() for line in report.plot(Figure().subplots()).axes[0].lines]
    for name in ("jit", "fuse"):
        assert data[name].keys() == usual[name].keys() and data[name]["flops"]
        said = [
            data[name]["peak_bytes"] is None,
            "RESOURCE_EXHAUSTED" in (data[name]["refused"] or ""),
            f"{name} (refused by the compiler)" in legend,
            *(f"refused the step under {name}" in t for t in (str(report), report._repr_html_())),
        ]
        assert set(said) == {name in refused}
    assert "TileRows" in str(report)
