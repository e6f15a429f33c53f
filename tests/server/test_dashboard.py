import math

import pytest

import stepscope
from tests.helpers import log_all, serving, wait_until

pytestmark = pytest.mark.browser


def plotted(page, selector, expression):
    return page.locator(f"{selector} .js-plotly-plot").first.evaluate(f"plot => {expression}")


@pytest.mark.slow
def test_the_demo_trains_diagnoses_and_shows_its_runs(tmp_path, page):
    with serving("demo", "--out", tmp_path) as (url, printed):
        found = [(f.run, f.rule, f.layer) for f in stepscope.check(tmp_path)]
        assert [(run, rule) for run, rule, _ in found] == [
            ("fp16-softmax", "non_finite"),
            ("new-head", "not_updating"),
        ]
        assert found[0][2].endswith(".attention")
        assert found[1][2] == "head"
        assert all(word in printed for finding in found for word in finding)
        losses = (
            stepscope.load(tmp_path / "healthy").scalars().query("tag == 'train/loss'")["value"]
        )
        assert losses.iloc[-1] < losses.iloc[0] / 2

        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        page.wait_for_selector("#heatmap .hm image")
        page.wait_for_selector("#scalars .scatterlayer .js-line", state="attached")
        assert page.locator("#runs li").count() == 3
        assert page.locator("#scalars figcaption").all_inner_texts() == [
            "train/loss",
            "val/loss",
            "lr",
        ]
        assert all(word in page.inner_text("#findings") for finding in found for word in finding)
        assert found[0][2] + ".qkv" in page.text_content("#heatmap")
        assert plotted(page, "#heatmap", "plot.data.length") == 2  # the norms, and the NaNs

        page.get_by_role("button", name="Show layers").last.click()
        wait_until(lambda: plotted(page, "#heatmap", "plot.data.length") == 1)
        assert page.input_value("#layers-run") == "new-head"
        page.get_by_role("checkbox", name="fp16-softmax").uncheck()
        wait_until(lambda: plotted(page, "#scalars", "plot.data.length") == 2)
        assert "non_finite" not in page.inner_text("#findings")
        assert all(request.startswith((url, "data:", "blob:")) for request in requests)
        page.goto("about:blank")


def test_a_new_run_appears_and_grows_without_losing_the_zoom(tmp_path, page):
    with serving("serve", "--logdir", tmp_path) as (url, _):
        page.goto(url)
        page.get_by_text("There are no runs").wait_for()
        with stepscope.start(tmp_path / "live") as recorder:
            for value in range(10):
                recorder.log({"loss": value})
            wait_until(lambda: plotted(page, "#scalars", "plot.data[0].y.length") == 10)
            assert "running" in page.inner_text("#runs")
            box = page.locator("#scalars .nsewdrag").first.bounding_box()
            page.mouse.move(box["x"] + 60, box["y"] + 60)
            page.mouse.down()
            page.mouse.move(box["x"] + 160, box["y"] + 62, steps=5)
            page.mouse.up()
            wait_until(lambda: not plotted(page, "#scalars", "plot.layout.xaxis.autorange"))
            zoom = plotted(page, "#scalars", "plot.layout.xaxis.range")
            recorder.log({"loss": math.nan})
        page.locator("#findings").get_by_text("non_finite").wait_for()
        wait_until(lambda: plotted(page, "#scalars", "plot.data[0].y.length") == 11)
        assert plotted(page, "#scalars", "plot.layout.xaxis.range") == zoom
        assert "finished" in page.inner_text("#runs")
        page.goto("about:blank")


def test_users_text_stays_text(tmp_path, page):
    name = "<a href='x'><img src=x onerror=alert(1)>"
    log_all(tmp_path / name, [1, 2, math.nan], tag=f"{name} loss")
    with serving("serve", tmp_path) as (url, _):
        page.goto(url)
        page.locator("#scalars .nsewdrag").first.hover(force=True)
        page.locator("#scalars .hoverlayer").get_by_text(name).wait_for()
        assert all(name in page.inner_text(part) for part in ("#runs", "#findings", "#scalars"))
        assert page.locator("main a, main img, #runs img").count() == 0
        page.goto("about:blank")
