"""The names that the dialog for saving hands back."""

import pytest

from fissure.gui.common.dialogs import with_one_suffix


@pytest.mark.parametrize(
    ("chosen", "written"),
    [("a.PDF", "a.PDF"), ("v1.2", "v1.2.html"), ("v1.2.pdf", "v1.2.pdf"), ("a.pdf.html", "a.pdf")],
)
def test_the_suffix_that_was_typed_decides(chosen, written, tmp_path):
    assert with_one_suffix(tmp_path / chosen, (".html", ".pdf"), ".html").name == written


def test_a_changed_name_overwrites_nothing(tmp_path):
    (tmp_path / "a.pdf").touch()
    path = with_one_suffix(tmp_path / "a.pdf.html", (".html", ".pdf"), ".html")
    assert path.suffix == ".pdf" and not path.exists()
