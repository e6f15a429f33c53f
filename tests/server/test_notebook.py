import re

import pytest

from tests.helpers import get, wait_until
from tests.server.support import card, settles, write


def is_up(url):
    try:
        return get(f"{url}api/v1/runs", wait=0)[0] == 200
    except OSError:
        return False


@pytest.mark.browser
def test_the_magic_shows_the_dashboard_in_a_cell_until_the_kernel_ends(tmp_path, page):
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    write(tmp_path / "my runs" / "a", loss=[3, 2])
    sources = ["%load_ext stepscope", *['%stepscope "my runs"'] * 2, "%stepscope absent"]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    client = NotebookClient(notebook, allow_errors=True, shutdown_kernel="immediate", timeout=120)
    with client.setup_kernel(cwd=str(tmp_path)):
        _, first, again, bad = (client.execute_cell(c, i) for i, c in enumerate(notebook.cells))
        html = first.outputs[0].data["text/html"]
        assert again.outputs[0].data["text/html"] == html
        assert "no such folder" in bad.outputs[0].evalue
        url = re.search(r'src="(.*?)"', html)[1]
        (tmp_path / "notebook.html").write_text(html)
        page.goto((tmp_path / "notebook.html").as_uri())
        settles(card(page.frames[1], "loss"), "plot.data[0].y", [3, 2])
        page.goto("about:blank")
    wait_until(lambda: not is_up(url))
