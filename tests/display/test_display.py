"""What a notebook shows."""

import base64
import re
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp

NAME = "<script>alert('x')</script>"
needs_a_mesh = pytest.mark.skipif(ofx.device_count() < 4, reason="needs four devices")


class Page(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.text, self.source = set(), "", value._repr_html_()
        self.feed(self.source)
        assert not self.tags & {"script", "link", "iframe"} and "http" not in re.sub(r"base64,\S+", "", self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_an_array_draws_its_values():
    x = jnp.zeros((2, 5, 6)).at[0, 0, :3].set(jnp.array([-2, 2, np.nan]))
    page = Page(x)
    png = base64.b64decode(re.search(r"base64,([^\"]+)", page.source)[1])
    first_row = zlib.decompress(png[41:-16])[1:13]
    assert list(first_row) == [33, 102, 172, 178, 24, 43, 0, 200, 0, 247, 247, 247]
    assert repr(x) in page.text and "blue -2 to red 2" in page.text
    assert jnp.ones(3)._repr_html_() is None


@needs_a_mesh
def test_layouts_show_who_holds_what(capsys):
    mesh = ofx.make_mesh((2, 2), (NAME, "model"))
    sharding = ofx.NamedSharding(mesh, ofx.P(NAME))
    x, (a, b, c, d) = ofx.device_put(np.ones((5, 2)), sharding), mesh.device_list
    assert f"{a} {b}[0:3, :]{c} {d}[3:5, :]" in Page(x).text
    assert f"{d}{NAME}=1 model=1" in Page(mesh).text
    assert f"{c} {d}[part 1, :]" in Page(sharding).text
    ofx.debug.visualize_array_sharding(x)
    assert f"| [3:5, :] on {c},{d} |" in capsys.readouterr().out


@needs_a_mesh
def test_a_report_has_sources_lines_bytes_and_reasons():
    def function(x, w):
        return jnp.tanh(x @ w)  # <b>

    function.__name__ = NAME
    step = ofx.shard(function, ofx.make_mesh((4,), ("model",)), (ofx.P(None, "model"), ofx.P("model")), ofx.P())
    report = ofx.explain(step)(np.ones((256, 64)), np.ones((64, 1)))
    for text in (Page(report).text, repr(report)):
        assert NAME in text and "jnp.tanh(x @ w)  # <b>" in text
        assert "f32[256,1] is a partial sum over model, and is needed" in text
    assert report.kernels[-1].source in Page(report).text
    assert ofx.explain(jnp.tanh)(np.ones(256)).kernels[0].bytes == 2048


@pytest.mark.parametrize(
    ("values", "legend"),
    [
        (np.arange(20) > 3, "bool[20], white 0 to red 1"),
        (np.arange(20) * -1j, "c64[20], magnitudes, white 0 to red 19"),
        (np.full(20, np.nan), "f32[20], green is not finite"),
        (np.zeros(20), "f32[20], white 0"),
    ],
)
def test_a_legend_names_only_the_colours_that_are_drawn(values, legend):
    assert Page(jnp.asarray(values)).text.endswith(legend)
